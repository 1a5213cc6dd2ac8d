"""The job scripts on a real two-node Slurm, in a network namespace of its own. It needs root and Slurm's daemons."""

import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from support import (
    BIN_DIRECTORY,
    ROOT,
    TOY_CONFIG,
    load_last_checkpoint,
    read_directory,
    read_losses,
    run_shard,
    wait_until,
)

from cpg3d.storage.reader import DatasetReader
from cpg3d.training.metric_logger import read_metrics

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root, slurmctld and slurmd"),
]

FINAL_STATES = ("FAILED", "TIMEOUT", "COMPLETED", "CANCELLED")

SLURM_CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.sock
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/controller.pid
SlurmdSpoolDir={directory}/%n
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=48 RealMemory=512000 Gres=gpu:4
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=48 RealMemory=512000 Gres=gpu:4
NodeName=n3 NodeHostname={host} NodeAddr=127.0.0.1 Port=17003 CPUs=8 RealMemory=512000
PartitionName=cpu Nodes=n3
PartitionName=main Nodes=n1,n2 Default=YES GraceTime=90 PriorityTier=1
PartitionName=exclusive Nodes=n1,n2 OverSubscribe=EXCLUSIVE GraceTime=900 PriorityTier=1
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
"""

MOCK_ACCELERATE = """#!{python}
import json, os, pathlib, sys
launch = {{name: value for name, value in os.environ.items() if name.startswith(("CUDA_", "SLURM_", "TORCH_"))}}
launch["num_processes"] = sys.argv[sys.argv.index("--num_processes") + 1]
pathlib.Path("{directory}", "node-" + launch["SLURM_PROCID"] + ".json").write_text(json.dumps(launch))
"""


class Cluster:
    """Runs Slurm's commands in `directory`, inside the network namespace of `namespace_process`."""

    def __init__(self, directory, namespace_process):
        self.directory = directory
        self.command_prefix = ["nsenter", "--net", "--target", str(namespace_process.pid)]
        self.environment = os.environ | {
            "SLURM_CONF": str(directory / "slurm.conf"),
            "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}",
            "MASTER_ADDR": "127.0.0.1",
        }

    def run(self, *arguments, **variables):
        command = [*self.command_prefix, *map(str, arguments)]
        environment = self.environment | variables
        result = subprocess.run(
            command, env=environment, cwd=self.directory, capture_output=True, text=True, check=True
        )
        return result.stdout

    def submit_job(self, *arguments, **variables):
        return self.run("sbatch", "--parsable", *arguments, **variables).strip()

    def get_job_field(self, job, name):
        return self.run("scontrol", "-o", "show", "job", job).split(f" {name}=")[1].split()[0]

    def wait_for_state(self, job, expected_state):
        def has_expected_state():
            state = self.get_job_field(job, "JobState")
            assert state == expected_state or state not in FINAL_STATES, self.read_log(job)
            return state == expected_state

        wait_until(has_expected_state, timeout=300, interval=0.5)

    def read_log(self, job):
        return (self.directory / f"slurm-{job}.out").read_text()


def kill_process_tree(process):
    for member in (*psutil.Process(process.pid).children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slurm")
    for name in ("slurm", "launchers"):
        (directory / name).symlink_to(ROOT / name)
    (directory / "slurm.conf").write_text(
        SLURM_CONFIG.format(directory=directory, host=socket.gethostname().split(".")[0])
    )
    (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (directory / "gres.conf").write_text(f"NodeName=n[1-2] Name=gpu File={directory}/gpu[0-3]\n")
    (directory / "munge.key").write_bytes(os.urandom(64))
    for gpu in range(4):
        os.mknod(directory / f"gpu{gpu}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    with ExitStack() as stack:

        def start_daemon(*arguments, **options):
            log_file = stack.enter_context((directory / "daemons.log").open("a"))
            process = subprocess.Popen(arguments, stderr=log_file, **options)
            stack.callback(kill_process_tree, process)
            return process

        # The daemons listen on every address, so they get a network that has nothing but loopback.
        setup = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo up && exec sleep infinity"
        namespace_process = start_daemon("unshare", "--net", "sh", "-c", setup, stdout=subprocess.PIPE)
        assert namespace_process.stdout.readline() == b"up\n"
        cluster = Cluster(directory, namespace_process)
        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start_daemon(
            *cluster.command_prefix, "munged", "--foreground", "--force", f"--socket={directory}/munge.sock", *files
        )
        wait_until((directory / "munge.sock").exists)
        for daemon in ("slurmctld -D -c", "slurmd -D -N n1", "slurmd -D -N n2", "slurmd -D -N n3"):
            start_daemon(*cluster.command_prefix, *daemon.split(), env=cluster.environment)
        wait_until(
            lambda: cluster.run("sinfo", "-h", "-p", "main", "-o", "%D %T").split() == ["2", "idle"], interval=0.5
        )
        yield cluster
        wait_until(lambda: not cluster.run("squeue", "--noheader"), interval=0.5)


@pytest.fixture(autouse=True)
def cancel_remaining_jobs(cluster):
    """The jobs of a failed test would otherwise occupy the nodes."""
    yield
    cluster.run("scancel", "--user=root")


def submit_long_run(cluster, data, run, *options, **variables):
    """Submit a run of 100,000 epochs. Its config file is read at each start, so a test can set `max_steps` later."""
    config = run.with_suffix(".yaml")
    config.write_text(TOY_CONFIG.read_text().replace("train: {", "train: {epochs: 100000, "))
    job = cluster.submit_job(*options, "slurm/train.sh", config, f"data.path={data}", f"run.dir={run}", **variables)
    wait_until(lambda: read_losses(run) or cluster.get_job_field(job, "JobState") == "FAILED", interval=0.5)
    assert read_losses(run), cluster.read_log(job)
    return job


def finish_after_requeue(cluster, job, run):
    cluster.wait_for_state(job, "PENDING")
    saved_step = load_last_checkpoint(run).record.step
    assert saved_step == len(read_losses(run))
    run.with_suffix(".yaml").write_text(
        TOY_CONFIG.read_text().replace("train: {", f"train: {{epochs: 100000, max_steps: {saved_step + 3}, ")
    )
    # Slurm waits two minutes after a requeue, because nodes refuse a restart within the same second.
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+5")
    cluster.wait_for_state(job, "COMPLETED")
    assert f"resumed at step {saved_step}\n" in cluster.read_log(job)
    assert [line["step"] for line in read_metrics(run) if "loss" in line] == list(range(1, saved_step + 4))
    assert cluster.get_job_field(job, "Restarts") == "1"


def test_two_nodes_under_zero2_meet_the_time_limit_requeue_and_finish(cluster, data, tmp_path):
    options = "--nodes=2", "--time=2", "--signal=B:USR1@45"
    job = submit_long_run(cluster, data, tmp_path / "run", *options, LAUNCHER="zero2")
    finish_after_requeue(cluster, job, tmp_path / "run")
    assert cluster.read_log(job).count("engine ZeRO-2, ranks 2 ") == 2


def test_a_preempted_job_uses_its_grace_time_and_resumes(cluster, data, tmp_path):
    """The rank is suspended for longer than the launcher's default shutdown timeout, as in a slow save."""
    job = submit_long_run(cluster, data, tmp_path / "run")
    (rank,) = find_ranks(tmp_path / "run")
    cluster.submit_job("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    deadline = time.monotonic() + 120
    # Slurm sends SIGCONT before SIGTERM.
    while "closing signal SIGTERM" not in cluster.read_log(job):
        assert time.monotonic() < deadline, cluster.read_log(job)
        rank.suspend()
        time.sleep(0.001)
    rank.suspend()
    time.sleep(35)
    assert rank.is_running()
    rank.resume()
    finish_after_requeue(cluster, job, tmp_path / "run")


def find_ranks(run_directory):
    """Return the ranks that train in `run_directory`. Slurm detaches them from this process."""
    ranks = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if f"run.dir={run_directory}" in process.cmdline() and "LOCAL_RANK" in process.environ():
                ranks.append(process)
    return ranks


@pytest.fixture
def record_launch(cluster, tmp_path):
    """Return a function that runs a job with a mock `accelerate`, and returns what each node's launcher was given."""
    executable = tmp_path / "bin/accelerate"
    executable.parent.mkdir()
    executable.write_text(MOCK_ACCELERATE.format(python=sys.executable, directory=tmp_path))
    executable.chmod(0o755)

    def run_job(*arguments):
        job = cluster.submit_job(*arguments, PATH=f"{executable.parent}:{os.environ['PATH']}")
        cluster.wait_for_state(job, "COMPLETED")
        return [json.loads(path.read_text()) for path in sorted(tmp_path.glob("node-*.json"))]

    return run_job


@pytest.mark.parametrize("script", ["train", "evaluate"])
@pytest.mark.parametrize(
    ("options", "node_count", "gpu_count", "cpu_count", "restart_count"),
    [
        ("", 1, 1, 8, 0),
        ("--exclusive --nodes=2", 2, 4, 48, 0),
        ("--partition=exclusive", 1, 4, 48, 0),
        ("--gres=gpu:4 --cpus-per-gpu=3", 1, 4, 12, 0),
        ("--cpus-per-task=12", 1, 1, 12, 0),
        ("--gpus-per-node=4 --ntasks-per-node=4 --cpus-per-task=3", 1, 4, 12, 0),
        ("--gpus-per-node=4 --nodes=2", 2, 4, 32, 1),
        ("--gpus-per-node=4 --no-requeue", 1, 4, 8, 0),
    ],
)
def test_the_launcher_gets_every_allocated_gpu_and_core(
    script, options, node_count, gpu_count, cpu_count, restart_count, record_launch
):
    launches = record_launch(*options.split(), f"slurm/{script}.sh")
    assert len(launches) == node_count
    for launch in launches:
        assert len(launch["CUDA_VISIBLE_DEVICES"].split(",")) == gpu_count
        assert int(launch["num_processes"]) == node_count * gpu_count
        assert int(launch["SLURM_CPUS_ON_NODE"]) == cpu_count
        assert int(launch.get("SLURM_RESTART_COUNT", 0)) == restart_count


def test_the_shutdown_timeout_covers_the_partitions_grace_time(record_launch):
    (launch,) = record_launch("--partition=exclusive", "slurm/train.sh")
    assert launch["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "900"


def test_scancel_saves_and_does_not_requeue(cluster, data, tmp_path):
    job = submit_long_run(cluster, data, tmp_path / "run", "--gpus-per-node=2")
    cluster.run("scancel", job)
    cluster.wait_for_state(job, "CANCELLED")
    assert "engine DDP, ranks 2 " in cluster.read_log(job)
    assert cluster.get_job_field(job, "MemPerTres").endswith("gpu:32768")
    assert cluster.get_job_field(job, "Restarts") == "0"
    assert load_last_checkpoint(tmp_path / "run").record.step == len(read_losses(tmp_path / "run"))
    assert not list(cluster.directory.glob(".cpg3d-stop-*"))


def test_evaluation_on_two_nodes(cluster, trained, data, tmp_path):
    arguments = trained, "--data", data, "--views", 1, "--json", tmp_path / "a result.json"
    cluster.wait_for_state(cluster.submit_job("--nodes=2", "slurm/evaluate.sh", *arguments), "COMPLETED")
    result = json.loads((tmp_path / "a result.json").read_text())
    assert result["samples"] == len(DatasetReader(data).get_split_shapes("test"))


@pytest.mark.parametrize("partition", ["main", "cpu"])
def test_an_array_job_writes_the_same_dataset_also_where_there_is_no_gpu(partition, cluster, tmp_path):
    arguments = "synthetic", "--shapes", 40, "--views", 1, "--no-priors", "--out"
    cluster.submit_job(
        "--array=1-3", f"--partition={partition}", "slurm/shard.sh", *arguments, tmp_path / "the array's"
    )
    wait_until((tmp_path / "the array's").exists, timeout=200, interval=0.5)
    run_shard(*arguments, tmp_path / "alone")
    assert read_directory(tmp_path / "the array's") == read_directory(tmp_path / "alone")
