"""Runs a Python command in a process that is forked from a server, which has imported the trainer and its libraries.

The process has its own session, environment, output and exit status. It skips the imports and the interpreter's
finalization, so use `support.start_process` to test those, or to set a variable that a library reads on import, such
as HF_ENDPOINT or OMP_NUM_THREADS.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

PRELOADED_MODULES = ["cpg3d.experiments.trials", "accelerate.commands.accelerate_cli", "torch.utils.tensorboard"]
"""A process has one fork server, so `cpg3d study` shares this one."""
OUTPUT_DESCRIPTORS = (1, 2)


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests and torch's launcher use."""

    def __init__(self, start_method, command, environment, output_path=None):
        context = multiprocessing.get_context(start_method)
        self.command = [str(argument) for argument in command]
        self.output_path = output_path
        self.process = context.Process(target=run_in_child, args=(self.command, environment, output_path))
        self.process.start()
        self.pid = self.process.pid

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self.process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.command, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        output = self.output_path.read_text()
        self.output_path.unlink()
        return output, None

    def terminate(self):
        self.process.terminate()


def fork_process(command, **variables):
    """Like `support.start_process`, for a Python script or `python -m`. `accelerate launch` forks its ranks too."""
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", **{name: str(value) for name, value in variables.items()}}
    descriptor, output_path = tempfile.mkstemp(suffix=".log")
    os.close(descriptor)
    return ForkedProcess("forkserver", command, environment, Path(output_path))


def fork_rank(handler, command, environment):
    return ForkedProcess("fork", command, environment)


def run_in_child(command, environment, output_path):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    reset_signal_handlers()
    if output_path:
        with output_path.open("a") as output_file:
            for descriptor in OUTPUT_DESCRIPTORS:
                os.dup2(output_file.fileno(), descriptor)
    sys.stdout.reconfigure(line_buffering=True)
    SubprocessHandler._popen = fork_rank
    run_as_main(command)


def reset_signal_handlers():
    """Remove the handlers that a rank inherits from its launcher, as `exec` would."""
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def run_as_main(command):
    arguments = list(command)
    while arguments[0] in (sys.executable, "-u"):
        del arguments[0]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
