"""Ties the lifetime of a worker process to its parent's. It imports nothing from cpg3d, so every layer can use it."""

import fcntl
import multiprocessing
import os
import signal


def exit_with_parent() -> None:
    """Pool initializer: ignore SIGINT, which the parent handles, and receive SIGKILL when the parent exits.

    The kernel sends the signal when the parent's end of the sentinel pipe closes. Unlike a watchdog thread, this works
    while an extension module holds the GIL. Unlike PR_SET_PDEATHSIG, it works with the forkserver start method.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent, "exit_with_parent must run in a multiprocessing child"
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
    flags = fcntl.fcntl(parent.sentinel, fcntl.F_GETFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, flags | os.O_ASYNC)
    if not parent.is_alive():
        os._exit(1)
