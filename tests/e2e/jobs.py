"""Jobs that run in the background, so that a test can watch, signal and kill their processes."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from harness import BINARY, config_beside_output, environment

PATIENCE_SECONDS = 120


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def logged_steps(folder):
    metrics = folder / "metrics.jsonl"
    return metrics.read_bytes().count(b'"loss"') if metrics.exists() else 0


def read_process(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def is_alive(pid):
    return read_process(pid, "stat").rpartition(") ")[2][:1] not in ("", "Z", "X")


def kill_all(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def wait_until(holds, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
        time.sleep(0.005)


def heed_signals():
    """Tests that run in the background, or under nohup, would hand these on as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


class Job:
    """A command in a process group of its own."""

    def __init__(self, command, env=None, cwd=None):
        self.output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=self.output,
            env=environment(**(env or {})),
            cwd=cwd,
            start_new_session=True,
            preexec_fn=heed_signals,
        )
        self.pid = self.process.pid

    @property
    def said(self):
        return os.pread(self.output.fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def running(self):
        return self.process.poll() is None

    @property
    def children(self):
        """Oldest first, which is by rank."""
        threads = Path(f"/proc/{self.pid}/task").glob("*")
        return [
            int(pid) for thread in threads for pid in read_process(self.pid, f"task/{thread.name}/children").split()
        ]

    def wait_until(self, holds):
        """Fails if the job ends first."""
        wait_until(lambda: holds() or not self.running)
        assert holds(), self.said

    def wait_for_step(self, folder, step):
        self.wait_until(lambda: logged_steps(folder) >= step)

    def ends(self, status=0, within=PATIENCE_SECONDS):
        """Returns what it printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(within)
        assert self.process.returncode == status, f"exit {self.process.returncode}:\n{self.said}"
        return self.said

    def close(self):
        if self.running:
            kill_all([*self.children, -self.pid])
            self.process.wait()
        self.output.close()


class Jobs(contextlib.ExitStack):
    """Starts jobs, and kills what is left of them on the way out."""

    def run(self, *command, **options):
        return self.enter_context(contextlib.closing(Job(command, **options)))

    def train(self, settings, *arguments, under=(), **options):
        """Pass a config's path instead of `settings` where an earlier job may be reading that file."""
        config = settings if isinstance(settings, Path) else config_beside_output(settings)
        return self.run(*under, BINARY, "--config", config, *arguments, **options)

    def train_on_nodes(self, settings, *arguments, ranks_per_node=1, on_node_1=(), **options):
        """Two launchers that meet on loopback. Node 1 starts first, and alone gets the flags `on_node_1`."""
        config = config_beside_output(settings)
        flags = ["--nnodes", 2, "--nproc-per-node", ranks_per_node, "--master-port", free_port(), *arguments]
        flags += ["--master-addr", "127.0.0.1"]
        second = self.train(config, *flags, "--node-rank", 1, *on_node_1, **options)
        return [self.train(config, *flags, "--node-rank", 0, **options), second]
