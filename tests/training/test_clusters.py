"""Faults on a cluster's nodes. The GPUs are mocked; the processes are real."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from forked_process import fork_process
from support import DRIVER, build_launch_command, build_toy_arguments, start_process, train_in_process, wait_for_process

from cpg3d.errors import UserError
from cpg3d.runtime import distributed
from cpg3d.runtime.devices import get_default_device
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.training import stopping, trainer
from cpg3d.training.compiler import prepare_compiler


@pytest.mark.parametrize(
    ("fault", "cause"), [("kill-worker", "a loader worker died"), ("read-error", "train-00000.tar")]
)
def test_a_failed_loader_worker_ends_the_run_with_a_short_error(fault, cause, three_class_data, tmp_path):
    data = shutil.copytree(three_class_data, tmp_path / "data")
    arguments = build_toy_arguments(data, tmp_path / "run", "data.workers=2", "train.batch_size=4")
    process = fork_process([sys.executable, DRIVER, *arguments], FAULT=f"{fault} 2 0")
    output = wait_for_process(process, expect_success=False, timeout=90)
    assert cause in output.splitlines()[-1]
    assert "Traceback" not in output


def test_workers_are_forked_once_before_the_process_group(three_class_data, tmp_path, monkeypatch):
    events = []
    original_fork = os.fork

    def record_fork():
        events.append("fork")
        return original_fork()

    def record_process_group(timeout_seconds):
        events.append("group")
        return DistributedContext(timeout_seconds)

    monkeypatch.setattr(os, "fork", record_fork)
    monkeypatch.setattr(trainer, "DistributedContext", record_process_group)
    overrides = "data.workers=2", "train.batch_size=8", "train.epochs=2", "train.validate_every_epochs=1"
    train_in_process(three_class_data, tmp_path, *overrides)
    assert events == ["fork", "fork", "group"]


@pytest.mark.slow
def test_workers_need_no_space_in_dev_shm(data, tmp_path):
    unshare = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs the permission to mount in a private namespace")
    arguments = build_toy_arguments(data, tmp_path, "data.workers=2", "train.max_steps=3")
    process = start_process([*unshare, sys.executable, DRIVER, *arguments])
    assert "finished at step 3" in wait_for_process(process, timeout=120)


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(distributed, "select_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UserError, match="has 4 ranks, and they see 1 GPU"):
        DistributedContext()


@pytest.mark.parametrize(
    ("is_available", "capability", "cause"),
    [(False, (9, 0), "driver is too old"), (True, (7, 0), "no kernels for the X"), (True, (8, 9), None)],
)
def test_a_gpu_that_this_torch_cannot_use_is_an_error(is_available, capability, cause, data, tmp_path, monkeypatch):
    return_values = {
        "device_count": 8,
        "is_available": is_available,
        "get_device_capability": capability,
        "get_device_name": "X",
        "get_arch_list": ["sm_75", "sm_86", "sm_90a", "compute_120"],
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    if not cause:
        assert get_default_device().type == "cuda"
        return
    with pytest.raises(SystemExit, match=f"{cause}.*Install.*CUDA 12.6"):
        train_in_process(data, tmp_path / "run", "train.max_steps=1")


def test_compiling_requires_build_tools_and_uses_only_the_ranks_cpus(tmp_path, monkeypatch):
    from torch._inductor import config

    context = SimpleNamespace(device=torch.device("cuda"), cpus_per_rank=3)
    monkeypatch.setattr(config, "compile_threads", 32)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(UserError, match=r"needs no-such-compiler and Python\.h .*train\.compile=false"):
        prepare_compiler(context)
    monkeypatch.setenv("CC", sys.executable)
    (tmp_path / "Python.h").touch()
    prepare_compiler(context)
    assert config.compile_threads == 3


@pytest.mark.parametrize(("step_seconds", "expected_poll_counts"), [(0.02, range(18, 30)), (2, [1000])])
def test_ranks_poll_for_a_stop_about_once_per_second(step_seconds, expected_poll_counts, monkeypatch):
    now = 0.0
    poll_count = 0

    def sum_over_two_ranks(values):
        nonlocal poll_count
        poll_count += 1
        return [2 * value for value in values]

    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: now))
    context = SimpleNamespace(world_size=2, is_main_process=False, launcher_pid=None, reduce_sum=sum_over_two_ranks)
    stop_request = stopping.StopRequest(context)
    for _ in range(1000):
        now += step_seconds
        votes = stop_request.poll_ranks(is_save_overdue=False)
        assert votes == stopping.RankVotes(should_stop=False, is_save_overdue=False)
    assert poll_count in expected_poll_counts

    stop_request.signal_number = signal.SIGTERM
    assert any(stop_request.poll_ranks(is_save_overdue=False).should_stop for _ in range(50))
    assert stop_request.is_confirmed


@pytest.mark.slow
def test_a_hung_rank_under_zero_fails_after_the_configured_timeout(data, tmp_path):
    arguments = build_toy_arguments(data, tmp_path, "train.timeout_seconds=20")
    process = start_process([*build_launch_command("zero2"), DRIVER, *arguments], FAULT="hang 3 1")
    assert "20000ms" in wait_for_process(process, expect_success=False, timeout=150)


def test_a_file_system_without_locks_is_named(data, tmp_path, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", raise_not_implemented)
    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    with pytest.raises(SystemExit, match=f"{tmp_path}: this file system has no file locks"):
        train_in_process(data, tmp_path)
