"""A stop signal saves a checkpoint: without a launcher, under each launcher, and when standard output is closed."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from support import (
    ROOT,
    build_launch_command,
    build_toy_arguments,
    load_last_checkpoint,
    read_losses,
    start_process,
    wait_for_process,
    wait_until,
)

from cpg3d.training.checkpoints import list_checkpoints

SLOW_SAVE_SECONDS = 6
"""The single-process launcher kills its descendants after 5 s."""

SLOW_SAVE_SCRIPT = f"""import runpy, time
import cpg3d.__main__

def train_with_slow_save(arguments, main=cpg3d.__main__.main):
    import safetensors.torch

    def save_slowly(*arguments, save=safetensors.torch.save_file, **options):
        time.sleep({SLOW_SAVE_SECONDS})
        save(*arguments, **options)

    safetensors.torch.save_file = save_slowly
    main(arguments)

cpg3d.__main__.main = train_with_slow_save
runpy.run_module("cpg3d.train", run_name="__main__")
"""

LISTENER_SCRIPT = """import sys, time, types
from cpg3d.training.stopping import StopRequest
stop_request = StopRequest(types.SimpleNamespace(is_main_process=False))
with stop_request.handle_signals():
    print("listening", flush=True)
    for line in sys.stdin:
        print(stop_request.signal_number, flush=True)
"""


def get_train_arguments(data, run_directory):
    return build_toy_arguments(
        data, run_directory, "train.epochs=100000", "train.validate_every_epochs=100000", "data.workers=1"
    )


def wait_for_training(process, run_directory):
    wait_until(lambda: len(read_losses(run_directory)) > 1 or process.poll() is not None)
    assert process.poll() is None


def assert_last_step_is_saved(run_directory):
    assert list_checkpoints(run_directory)
    assert load_last_checkpoint(run_directory).record.step == len(read_losses(run_directory))


@contextmanager
def kill_group_on_failure(process):
    try:
        yield process
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise


@pytest.mark.parametrize(
    ("output_kind", "signal_number"),
    [("terminal", signal.SIGHUP), pytest.param("pipe", signal.SIGUSR2, marks=pytest.mark.slow)],
)
def test_a_signal_saves_when_standard_output_is_closed(output_kind, signal_number, data, tmp_path):
    """A write to the closed terminal fails with EIO, and one to the closed pipe with EPIPE."""
    reader, writer = pty.openpty() if output_kind == "terminal" else os.pipe()
    command = [sys.executable, ROOT / "cpg3d/train.py", *get_train_arguments(data, tmp_path)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TERM": "xterm"}
    process = subprocess.Popen(command, stdout=writer, stderr=writer, env=environment, start_new_session=True)
    os.close(writer)
    with kill_group_on_failure(process):
        while len(read_losses(tmp_path)) < 2 and output_kind == "terminal":
            os.read(reader, 65536)
        wait_for_training(process, tmp_path)
        os.close(reader)
        os.killpg(process.pid, signal_number)
        assert process.wait(60) == 0
    assert_last_step_is_saved(tmp_path)


def test_nohup_ignores_sighup_and_no_other_stop_signal():
    command = ["nohup", sys.executable, "-c", LISTENER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:

        def send_signal(number):
            process.send_signal(number)
            process.stdin.write("\n")
            return int(process.stdout.readline())

        assert process.stdout.readline() == "listening\n"
        assert send_signal(signal.SIGHUP) == 0
        for number in (signal.SIGUSR2, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            assert send_signal(number) == number


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher_name", "target", "signal_name"),
    [
        ("gpu", "group", "SIGINT"),
        ("gpu", "group", "SIGHUP"),
        ("gpu", "launcher", "SIGTERM"),
        ("gpu", "launcher", "SIGKILL"),
        ("cpu", "group", "SIGINT"),
        ("cpu", "group", "SIGHUP"),
        ("cpu", "launcher", "SIGTERM"),
        ("cpu", "launcher", "SIGUSR2"),
        ("zero2", "group", "SIGINT"),
        ("zero2", "launcher", "SIGTERM"),
    ],
)
def test_a_signal_to_the_launcher_lets_a_slow_save_finish(launcher_name, target, signal_name, data, tmp_path):
    """A terminal sends Ctrl-C and a hangup to the process group."""
    script = tmp_path / "script.py"
    script.write_text(SLOW_SAVE_SCRIPT)
    run_directory = tmp_path / "run"
    rank_count = 1 if launcher_name == "gpu" else 2
    process = start_process(
        [*build_launch_command(launcher_name, rank_count), script, *get_train_arguments(data, run_directory)]
    )
    with kill_group_on_failure(process):
        wait_for_training(process, run_directory)
        send_signal = os.killpg if target == "group" else os.kill
        send_signal(process.pid, signal.Signals[signal_name])
        # This reads until every process that holds standard output has exited.
        output = wait_for_process(process, expect_success=None, timeout=90)
    assert_last_step_is_saved(run_directory)
    assert f"stopped and saved at step {len(read_losses(run_directory))};" in output
    assert "Traceback" not in output


PROBE_SCRIPT = """import os, signal, sys
import psutil
from cpg3d.training.supervisor import detach_from_launcher
detach_from_launcher()
print(sorted(psutil.Process().environ().keys() - psutil.Process().parent().environ().keys()), flush=True)
print(*(parent.pid for parent in psutil.Process().parents()), flush=True)
if sys.argv[1] == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(("outcome", "expected_status"), [("0", 0), ("7", 7), ("kill", 1)])
def test_a_supervised_process_keeps_the_launchers_variables_and_reports_its_status(outcome, expected_status):
    process = start_process(
        [sys.executable, "-c", PROBE_SCRIPT, outcome], ACCELERATE_MIXED_PRECISION="no", MASTER_PORT=1
    )
    added_variables, ancestors, *messages = wait_for_process(process, expect_success=None).splitlines()
    assert process.returncode == expected_status
    assert "ACCELERATE_MIXED_PRECISION" in added_variables
    assert "MASTER_PORT" in added_variables
    assert str(process.pid) not in ancestors.split()
    assert any("killed by signal 9" in message for message in messages) == (outcome == "kill")
