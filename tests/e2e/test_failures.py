"""Dead and stalled ranks, restarts, and stop signals."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest
from harness import Run, config_beside_output, random_tokens, train, write_tokens
from jobs import free_port, is_alive, logged_steps, read_process, wait_until

HOST = socket.gethostname()


@pytest.fixture
def endless(settings):
    return settings | {"run.steps": 1_000_000, "batch.global_size": 8}


@pytest.fixture
def folder(settings):
    return settings["run.output_dir"]


def causes(said):
    return [line for line in said.splitlines() if any(word in line for word in (" died", " stalled", " failed"))]


def assert_saved_every_step(folder):
    steps = logged_steps(folder)
    assert (folder / f"checkpoints/step-{steps}/manifest.json").exists()
    assert not (folder / "final").exists()
    return steps


def listening_ports(pid):
    own = {os.readlink(entry) for entry in Path(f"/proc/{pid}/fd").iterdir() if entry.is_socket()}
    sockets = [line.split() for name in ("tcp", "tcp6") for line in read_process(pid, f"net/{name}").splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in sockets if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def holds_back(pid, number):
    """Whether a process has got far enough to block or catch a signal."""
    masks = [line.split() for line in read_process(pid, "status").splitlines() if line.startswith(("SigBlk", "SigCgt"))]
    return any(int(mask, 16) >> (number - 1) & 1 for _, mask in masks)


# Rank 0 carries the heartbeats, so its loss takes another path.
@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(("sent", "cause"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "stalled")])
def test_a_dead_or_stalled_rank_ends_every_node_with_one_line_that_names_it(endless, folder, jobs, rank, sent, cause):
    timeout = {"launch.timeout_seconds": 5} if sent == signal.SIGSTOP else {}
    nodes = jobs.train_on_nodes(endless | timeout, ranks_per_node=2)
    nodes[0].wait_for_step(folder, 2)
    ranks = [pid for node in nodes for pid in node.children]
    os.kill(ranks[rank], sent)
    wait_until(lambda: not any(node.running for node in nodes), seconds=10)
    for node in nodes:
        (line,) = causes(node.ends(1))
        assert line.startswith(f"rank {rank} on {HOST}") and cause in line
    assert not any(map(is_alive, ranks))


def test_a_stalled_rank_is_noticed_though_it_has_no_peer(endless, folder, jobs):
    job = jobs.train(endless | {"launch.timeout_seconds": 1}, "--nproc-per-node", 1)
    job.wait_for_step(folder, 1)
    os.kill(job.children[0], signal.SIGSTOP)
    assert f"rank 0 on {HOST} stalled" in job.ends(1, within=10)


def test_a_job_of_one_rank_that_hangs_is_ended_by_the_timeout(endless, jobs, faulty_disk):
    job = jobs.train(endless | {"launch.timeout_seconds": 2}, env=faulty_disk("100", "*/metrics.jsonl"))
    assert f"rank 0 on {HOST} stalled while training (step 1" in job.ends(1, within=30)


def test_under_nohup_a_hangup_is_no_request_to_stop(endless, folder, jobs):
    job = jobs.train(endless, "--nproc-per-node", 2, under=["nohup"])
    job.wait_for_step(folder, 1)
    os.killpg(job.pid, signal.SIGHUP)
    job.wait_for_step(folder, logged_steps(folder) + 5)


def test_idle_clients_do_not_use_up_a_jobs_descriptors(endless, folder, jobs):
    limited = ["prlimit", "--nofile=256:256"]
    meeting = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    config = config_beside_output(endless | {"checkpoint.every": 1})
    first, _ = (jobs.train(config, under=limited, env=meeting | {"RANK": rank}) for rank in (0, 1))
    first.wait_for_step(folder, 1)
    ports = listening_ports(first.pid)
    assert meeting["MASTER_PORT"] in ports and len(ports) == 2
    idle = {
        port: [jobs.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(300)] for port in ports
    }
    first.wait_for_step(folder, logged_steps(folder) + 5)
    (heartbeats,) = ports - {meeting["MASTER_PORT"]}
    idle[heartbeats][-1].settimeout(20)
    assert idle[heartbeats][-1].recv(1) == b""


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_launcher_leaves_no_rank_and_ends_the_other_node(endless, folder, jobs, victim):
    nodes = jobs.train_on_nodes(endless, "--max-restarts", 3)
    nodes[0].wait_for_step(folder, 2)
    ranks = [pid for node in nodes for pid in node.children]
    os.kill(nodes[victim].pid, signal.SIGKILL)
    (line,) = causes(nodes[1 - victim].ends(1, within=10))
    assert f"rank {victim}" in line and HOST in line
    wait_until(lambda: not any(map(is_alive, ranks)), seconds=10)


def test_max_restarts_restarts_all_nodes_from_the_checkpoint_and_fresh_counts_once(endless, folder, jobs):
    nodes = jobs.train_on_nodes(endless | {"checkpoint.every": 2}, "--max-restarts", 1, "--fresh")
    nodes[0].wait_until(lambda: any(folder.glob("checkpoints/step-*")))
    os.kill(nodes[1].children[0], signal.SIGKILL)
    nodes[0].wait_until(lambda: "resuming from step" in nodes[0].said)
    nodes[0].wait_for_step(folder, logged_steps(folder) + 2)
    os.kill(nodes[0].children[0], signal.SIGKILL)
    for node in nodes:
        said = node.ends(1, within=10)
        assert said.count("restarting all ranks") == 1 and len(causes(said)) == 2, said
    assert Run(folder).column("step") == list(range(1, logged_steps(folder) + 1))
    assert not (folder / "earlier-1").exists()


@pytest.mark.parametrize(
    ("sent", "target"),
    [
        (signal.SIGINT, "launcher"),
        (signal.SIGTERM, "launcher"),
        (signal.SIGUSR1, "last rank"),
        (signal.SIGHUP, "process group"),
        (signal.SIGINT, "process group"),
    ],
)
def test_a_stop_signal_saves_exits_75_and_leaves_no_rank(endless, folder, jobs, sent, target):
    job = jobs.train(endless, "--nproc-per-node", 2, "--max-restarts", 1)
    job.wait_for_step(folder, 2)
    ranks = job.children
    os.kill({"launcher": job.pid, "last rank": ranks[1], "process group": -job.pid}[target], sent)
    assert "run the same command again" in job.ends(75, within=10)
    assert len(ranks) == 2 and not any(map(is_alive, ranks))
    assert_saved_every_step(folder)


def test_a_signal_to_one_node_stops_both_and_the_run_resumes_to_the_same_bits(endless, folder, jobs, tmp_path):
    nodes = jobs.train_on_nodes(endless)
    nodes[0].wait_for_step(folder, 2)
    os.kill(nodes[1].pid, signal.SIGUSR1)
    for node in nodes:
        node.ends(75, within=10)
    endless["run.steps"] = assert_saved_every_step(folder) + 2
    resumed = train(endless, ranks=2)
    unbroken = train(endless | {"run.output_dir": tmp_path / "unbroken"}, ranks=2)
    assert resumed.column("loss") == unbroken.column("loss")
    assert resumed.weight_bytes == unbroken.weight_bytes != []


@pytest.mark.parametrize(("ranks", "target"), [(1, "itself"), (2, "launcher"), (2, "rank")])
def test_a_stop_signal_during_start_up_is_kept(endless, folder, jobs, ranks, target):
    job = jobs.train(endless | {"launch.nproc_per_node": ranks})
    job.wait_until(lambda: job.children if target == "rank" else holds_back(job.pid, signal.SIGTERM))
    os.kill(job.children[0] if target == "rank" else job.pid, signal.SIGTERM)
    job.ends(75)
    assert_saved_every_step(folder)


def test_a_stop_signal_cuts_a_long_validation_short(endless, folder, jobs, tmp_path):
    long = write_tokens(tmp_path / "long.bin", random_tokens(1000) * 5000)
    job = jobs.train(endless | {"data.validation": [long], "run.eval_every": 1}, "--nproc-per-node", 2)
    job.wait_for_step(folder, 1)
    os.kill(job.pid, signal.SIGTERM)
    job.ends(75, within=10)
    assert assert_saved_every_step(folder) == 1 and Run(folder).validation == {}


def test_a_stop_signal_during_a_save_is_kept(endless, folder, jobs, faulty_disk):
    slow = faulty_disk("2", "*/.step-1.*/rank-00001.safetensors")
    job = jobs.train(endless | {"checkpoint.every": 1}, "--nproc-per-node", 2, env=slow)
    job.wait_until(lambda: any(folder.glob("checkpoints/.step-1.*/new/rank-00001.*")))
    os.kill(job.pid, signal.SIGINT)
    job.ends(75)
    assert_saved_every_step(folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_interrupt_ends_at_once_with_130(endless, folder, jobs, faulty_disk, ranks):
    job = jobs.train(endless | {"launch.nproc_per_node": ranks}, env=faulty_disk("100", "*/rank-00000.safetensors"))
    job.wait_for_step(folder, 1)
    children = job.children
    os.killpg(job.pid, signal.SIGINT)
    job.wait_until(lambda: any(folder.glob("checkpoints/.step-*")))
    assert job.said.count("a second Ctrl-C ends at once") == 1
    time.sleep(0.1)  # Two signals in quick succession count as one.
    os.killpg(job.pid, signal.SIGINT)
    job.ends(130, within=10)
    assert not any(map(is_alive, children))
