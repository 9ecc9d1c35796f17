"""Every way of starting ranks trains the run that one process does, and what cannot work is refused."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from harness import BINARY, ROOT, Run, assert_same_run, config_beside_output, tiny_settings, train, write_tokens
from jobs import free_port, is_alive, kill_all, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
HOST = socket.gethostname()


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run = train(tiny_settings(tmp_path_factory.mktemp("one")))
    assert "launching 1 rank, in this process" in run.stderr
    return run


@pytest.fixture
def check(settings, one_process):
    def matches(ranks):
        folder = settings["run.output_dir"]
        assert_same_run(Run(folder), one_process)
        assert {log.name for log in (folder / "logs").iterdir()} == {f"rank-{rank}.log" for rank in range(ranks)}

    return matches


def slurm_task(task, tasks, nodes):
    return {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": 0,
        "SLURM_JOB_NODELIST": "127.0.0.[1-2]" if nodes == 2 else "localhost",
        "SLURM_NNODES": nodes,
        "SLURM_NTASKS": tasks,
        "SLURM_PROCID": task,
        "SLURM_NODEID": task * nodes // tasks,
        "SLURM_LOCALID": task % (tasks // nodes),
    }


def test_the_file_sets_the_number_of_ranks_and_a_flag_wins_over_it(settings, check):
    settings["launch.nproc_per_node"] = 2
    assert "launching 2 ranks (launch.nproc_per_node)" in train(settings).stderr
    check(ranks=2)
    assert "launching 3 ranks (--nproc-per-node)" in train(settings, "--nproc_per_node=3", "--fresh").stderr
    check(ranks=3)


def test_two_nodes_of_two_ranks_meet_in_any_order(settings, jobs, check):
    nodes = jobs.train_on_nodes(settings | {"zero.stage": 3, "pipeline.stages": 2}, ranks_per_node=2)
    for number, node in enumerate(nodes):
        assert f"as node {number} of 2, in a world of 4" in node.ends()
    check(ranks=4)


def test_with_c10d_nodes_are_numbered_on_arrival_and_a_stranger_is_turned_away(settings, jobs, check):
    config = config_beside_output(settings)
    flags = ["--nnodes", 2, "--nproc-per-node", 1, "--rdzv-backend", "c10d", f"--rdzv_endpoint=localhost:{free_port()}"]
    gloo = {"ZEROTRAIN_TRANSPORT": "gloo"}
    first = jobs.train(config, *flags, "--rdzv-id", "ours", env=gloo)
    first.wait_until(lambda: "waiting for 2 nodes" in first.said)
    refusal = jobs.train(config, *flags, "--rdzv-id", "theirs").ends(2)
    assert "--rdzv-id ours" in refusal and "--rdzv-id theirs" in refusal
    assert "as node 1 of 2" in jobs.train(config, *flags, "--rdzv-id", "ours", env=gloo).ends()
    assert "as node 0 of 2" in first.ends()
    check(ranks=2)


def test_rank_and_world_size_alone_make_a_rank(settings, jobs, check):
    config = config_beside_output(settings | {"launch.nproc_per_node": 4})
    meeting = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    second, first = (jobs.train(config, env=meeting | {"RANK": rank}) for rank in (1, 0))
    assert "RANK and WORLD_SIZE are set" in first.ends()
    second.ends()
    check(ranks=2)


def test_static_torchrun_on_two_nodes(settings, jobs, check):
    config = config_beside_output(settings)
    flags = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [jobs.train(config, under=[*TORCHRUN, *flags, f"--node-rank={node}"]) for node in (0, 1)]
    assert "under torchrun" in nodes[0].ends()
    nodes[1].ends()
    check(ranks=2)


def test_torchrun_with_c10d_restarts_from_the_checkpoint_and_shows_our_error_file(settings, jobs, faulty_disk):
    settings |= {"run.steps": 4, "checkpoint.every": 2}
    flags = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    full = faulty_disk("full", "*/.step-4.*/rank-00001.*")
    said = jobs.train(settings, "--fresh", under=[*TORCHRUN, *flags, "--max-restarts=1"], env=full).ends(1)
    assert said.count("resuming from step 2") == 1, said
    root_cause = said[said.index("Root Cause") :]
    assert f"rank 1 on {HOST} failed" in root_cause and "No space left" in root_cause, said


def test_mpirun(settings, jobs, check):
    assert "under mpirun" in jobs.train(settings, under=[*MPIRUN, "-n", 3]).ends()
    check(ranks=3)


def test_ranks_do_not_outlive_an_mpirun_that_is_killed(settings, jobs):
    job = jobs.train(settings | {"run.steps": 1_000_000}, under=[*MPIRUN, "-n", 2])
    job.wait_for_step(settings["run.output_dir"], 1)
    ranks = job.children
    jobs.callback(kill_all, filter(is_alive, ranks))
    os.kill(job.pid, signal.SIGKILL)
    wait_until(lambda: len(ranks) == 2 and not any(map(is_alive, ranks)), seconds=10)


def test_tasks_of_srun_are_ranks(settings, jobs, check):
    config = config_beside_output(settings)
    # As under a wrapper script, in a job that was submitted from an interactive shell.
    inherited = {"SLURM_PTY_PORT": 40000, "SLURM_TASK_PID": os.getpid()}
    tasks = [jobs.train(config, env=slurm_task(task, tasks=4, nodes=2) | inherited) for task in range(4)]
    assert "under srun" in [task.ends() for task in tasks][0]
    check(ranks=4)


def test_a_batch_script_is_not_a_task_of_srun(settings, check):
    batch = {name: value for name, value in slurm_task(0, tasks=4, nodes=1).items() if name != "SLURM_STEP_ID"}
    train(settings, env=batch | {"ENVIRONMENT": "BATCH"})
    check(ranks=1)


@pytest.mark.parametrize("flags", [[], ["--standalone"]])
def test_the_shell_of_srun_pty_launches_its_own_ranks(settings, check, flags):
    shell = slurm_task(0, tasks=4, nodes=2) | {"SLURM_PTY_PORT": 40000}
    train(settings | {"launch.nproc_per_node": 2}, *flags, env=shell, timeout=60)
    check(ranks=2)


@pytest.mark.parametrize("as_kubeflow", [False, True])
def test_torchruns_variables_stand_for_its_flags(settings, jobs, check, as_kubeflow):
    config = config_beside_output(settings)
    env = {"PET_NNODES": 2, "PET_MASTER_PORT": free_port(), "PET_NPROC_PER_NODE": 2, "PET_STANDALONE": 0}
    nodes = [
        jobs.train(
            config,
            "--nproc-per-node=1",
            env=env | {"PET_NODE_RANK": node} | ({"RANK": node, "WORLD_SIZE": 4} if as_kubeflow else {}),
        )
        for node in (0, 1)
    ]
    for number, node in enumerate(nodes):
        assert f"as node {number} of 2, in a world of 2" in node.ends()
    check(ranks=2)


def test_torchruns_other_flags_get_a_notice_each(settings, check):
    flags = ["--tee=3", "--log_dir=logs", "--local-addr=127.0.0.1", "--monitor-interval=1", "--role=trainer"]
    said = train(settings, *flags, "--rdzv-conf", "join_timeout=60,is_host=1", ranks=2).stderr
    for name in ["--tee", "--log-dir", "--local-addr", "--monitor-interval", "--role", "--rdzv-conf is_host=1"]:
        assert said.count(f"notice: {name} has no effect") == 1, said
    assert "join_timeout=60" not in said
    check(ranks=2)


def test_the_sbatch_example_saves_and_requeues_and_the_requeued_job_resumes(settings, jobs, tmp_path):
    mocks = {
        "srun": 'SLURM_PROCID=1 SLURM_NODEID=1 "$@" &\n"$@"\nstatus=$?\nwait\nexit $status',
        "squeue": 'echo "$JOB_STATE"',
        "scontrol": 'echo "scontrol $*"',
    }
    for name, script in mocks.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ntrap : TERM\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = slurm_task(0, tasks=2, nodes=2) | {"NPROC_PER_NODE": 1, "PATH": f"{tmp_path}:{BINARY.parent}:/usr/bin:/bin"}
    run = Run(settings["run.output_dir"])
    script = [
        "bash",
        ROOT / "configs/slurm.sbatch",
        "--config",
        config_beside_output(settings | {"run.steps": 1_000_000}),
        "--fresh",
    ]

    stopped = 0
    # First it is preempted, and then cancelled.
    for restarts, state in enumerate(["RUNNING", "COMPLETING"]):
        job = jobs.run(*script, env=env | {"SLURM_RESTART_COUNT": restarts, "JOB_STATE": state})
        job.wait_for_step(run.folder, stopped + 1)
        os.killpg(job.pid, signal.SIGTERM)
        said = job.ends(75)
        assert "as node 1 of 2" in said
        assert (f"scontrol requeue {env['SLURM_JOB_ID']}" in said) == (state == "RUNNING")
        assert (f"resuming from step {stopped}" in said) == (restarts > 0)
        stopped = len(run.steps)


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        ("--nnodes 1:4 --nproc-per-node 2", {}, ["--nnodes 1:4", "elastic", "torchrun --no-python --nnodes 1:4"]),
        ("--nnodes 2 --node-rank 2", {}, ["--node-rank 2", "--nnodes 2"]),
        ("--nnodes 2 --standalone", {}, ["--standalone", "--nnodes"]),
        ("--nproc-per-node 0", {}, ["--nproc-per-node", "gpu, cpu or auto"]),
        ("--nproc-per-node gpu", {"CUDA_VISIBLE_DEVICES": ""}, ["no usable GPU"]),
        ("--nproc-per-nod 2", {}, ["did you mean --nproc-per-node"]),
        ("--rdzv-backend etcd", {}, ["etcd", "static, c10d"]),
        ("--nproc-per-node 4", {"RANK": 0, "WORLD_SIZE": 2}, ["--nproc-per-node", "WORLD_SIZE is 2"]),
        ("", {"PET_NODE_RANK": 1}, ["--node-rank 1", "PET_NODE_RANK=1"]),
        ("", {"RANK": 2, "WORLD_SIZE": 2}, ["RANK is 2"]),
        ("", {"RANK": 1, "WORLD_SIZE": 2}, ["MASTER_ADDR"]),
    ],
)
def test_a_launch_that_cannot_work_is_refused_before_anything_is_written(settings, flags, variables, words):
    refused = train(settings, *flags.split(), env=variables, status=2)
    assert all(word in refused.stderr for word in words), refused.stderr
    assert not refused.folder.exists()


def test_a_port_in_use_is_refused(settings):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"port {port} on {HOST} is in use" in train(settings, "--master-port", port, ranks=2, status=2).stderr


@pytest.mark.parametrize(
    ("own_flags", "words"),
    [
        (["--set", "optimizer.lr=0.007"], ["optimizer", "0.007", "0.003"]),
        (["--max-restarts", 1], ["--max-restarts 1"]),
        (["--allow-change", "optimizer.lr"], ["--allow-change", "optimizer.lr"]),
        (["--set", "optimizer.lrr=0.1"], ["optimizer.lrr", "did you mean"]),
        (["--config", "absent.toml"], ["absent.toml"]),
        (["--frehs"], ["did you mean --fresh"]),
    ],
    ids=["config", "launcher's flag", "rank's flag", "misspelt key", "no file", "misspelt flag"],
)
def test_a_node_that_differs_or_cannot_start_ends_both(settings, jobs, own_flags, words):
    for node in jobs.train_on_nodes(settings, on_node_1=own_flags):
        said = node.ends(2, within=30)
        assert all(word in said for word in words), said
    assert not settings["run.output_dir"].exists()


def test_node_0_that_cannot_start_waits_a_little_to_tell_a_later_one(settings, jobs):
    config = config_beside_output(settings)
    flags = ["--nnodes", 2, "--nproc-per-node", 1, "--master-port", free_port()]
    first = jobs.train(config, *flags, "--set", "optimizer.lrr=1")
    first.wait_until(lambda: "optimizer.lrr" in first.said)
    assert f"node 0 on {HOST} cannot start" in jobs.train(config, *flags, "--node-rank", 1).ends(2, within=30)
    assert first.ends(2, within=5).count("did you mean") == 1


def test_a_task_of_srun_that_cannot_read_its_config_ends_the_others(settings, jobs, tmp_path):
    configs = [config_beside_output(settings), tmp_path / "absent.toml"]
    tasks = [jobs.train(config, env=slurm_task(task, tasks=2, nodes=2)) for task, config in enumerate(configs)]
    assert "absent.toml" in [task.ends(2, within=30) for task in tasks][0]


def test_fresh_on_one_node_alone_moves_nothing(settings, jobs):
    run = train(settings)
    for node in jobs.train_on_nodes(settings, on_node_1=["--fresh"]):
        assert "differ in --fresh" in node.ends(2)
    assert run.final.exists() and not (run.folder / "earlier-1").exists()


def test_nodes_with_other_weights_under_one_name_are_refused(settings, jobs, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    for seed, folder in enumerate(folders):
        train(settings | {"run.output_dir": folder / "base", "run.seed": seed, "run.steps": 1})
    config = config_beside_output(tiny_settings(tmp_path, "/proc/self/cwd/base/final"))
    flags = ["--nnodes", 2, "--nproc-per-node", 1, "--master-port", free_port()]
    for node in [jobs.train(config, *flags, "--node-rank", n, cwd=cwd) for n, cwd in enumerate(folders)]:
        assert "the ranks differ in model's weights" in node.ends(2)


def test_nodes_with_other_data_under_one_name_are_refused(settings, jobs, tmp_path):
    # The link stands for a node's own disk: each process finds its own folder there.
    config = config_beside_output(settings | {"data.train": ["/proc/self/cwd/tokens.bin"]})
    other = write_tokens(tmp_path / "other/tokens.bin", [1] * 3000).parent
    flags = ["--nnodes", 2, "--nproc-per-node", 1, "--master-port", free_port()]
    for node in [jobs.train(config, *flags, "--node-rank", n, cwd=cwd) for n, cwd in enumerate([tmp_path, other])]:
        assert "the ranks differ in training data" in node.ends(2)


class Network:
    """Two hosts, each a network namespace with its own name and address, and the link between them."""

    def __init__(self, jobs):
        self.jobs = jobs
        self.names = [f"zerotrain-{os.getpid()}-{node}" for node in (0, 1)]
        if not shutil.which("ip"):
            pytest.skip("network namespaces need the ip command, from iproute2")
        for name in self.names:
            self.make("netns", "add", name)
            jobs.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
        self.make("-n", self.names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", self.names[1])
        for node in (0, 1):
            self.ip(node, "address", "add", f"192.0.2.{node + 1}/24", "dev", "wire")
            self.ip(node, "link", "set", "wire", "up")
            self.ip(node, "link", "set", "lo", "up")

    @staticmethod
    def make(*words):
        made = subprocess.run(["ip", *words], capture_output=True, text=True, check=False)
        if made.returncode != 0:
            pytest.skip(f"no right to make linked network namespaces: {made.stderr.strip()}")

    def ip(self, node, *words):
        subprocess.run(["ip", "-n", self.names[node], *words], check=True)

    def train(self, settings, ranks_per_node=1, env=None):
        config = config_beside_output(settings)
        flags = ["--nnodes", 2, "--nproc-per-node", ranks_per_node, "--master-addr", "192.0.2.1"]
        return [self.jobs.train(config, *flags, "--node-rank", node, under=self.host(node), env=env) for node in (0, 1)]

    def host(self, node):
        named = ["unshare", "--uts", "sh", "-c", f'hostname host-{node} && exec "$@"', "sh"]
        return ["ip", "netns", "exec", self.names[node], *named]


@pytest.fixture
def network(jobs):
    return Network(jobs)


def test_two_hosts_find_the_interface_that_links_them(settings, network, check):
    for node in network.train(settings | {"zero.stage": 2}, ranks_per_node=2):
        node.ends()
    check(ranks=4)
    log = (settings["run.output_dir"] / "logs/rank-3.log").read_text()
    assert "1 ranks through shared memory, and 2 through Gloo from 192.0.2.2" in log


def test_loopback_for_gloo_between_two_hosts_is_refused(settings, network):
    for node in network.train(settings, env={"GLOO_SOCKET_IFNAME": "lo"}):
        said = node.ends(2)
        assert "loopback address 127.0.0.1" in said and "GLOO_SOCKET_IFNAME" in said
    assert not settings["run.output_dir"].exists()


def test_a_cut_link_ends_both_hosts_in_time(settings, network):
    settings |= {"run.steps": 1_000_000, "launch.timeout_seconds": 5}
    nodes = network.train(settings, env={"GLOO_SOCKET_IFNAME": "wire"})
    nodes[0].wait_for_step(settings["run.output_dir"], 2)
    network.ip(1, "link", "set", "wire", "down")
    for node, other in zip(nodes, (1, 0), strict=True):
        said = node.ends(1, within=10)
        assert f"rank {other} on host-{other} stalled" in said, said
