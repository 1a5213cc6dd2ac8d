"""Stopping a command on a signal without losing its finished work."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from cpg3d.runtime.processes import get_stop_signals

SIGNAL_EXIT_STATUS_BASE = 128
"""A shell reports a process that signal N ended with the status 128 + N."""


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each stop signal that arrives during the block.

    Only the main thread can install signal handlers, so in any other thread this has no effect.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = get_stop_signals() if is_main_thread else ()
    with ExitStack() as stack:
        for signal_number in signal_numbers:
            previous_handler = signal.signal(signal_number, lambda number, _: handler(number))
            stack.callback(signal.signal, signal_number, previous_handler)
        yield


def exit_on_stop_signals() -> AbstractContextManager[None]:
    """Raise SystemExit on a signal during the block, so that `finally` clauses run."""
    return handle_stop_signals(lambda signal_number: sys.exit(SIGNAL_EXIT_STATUS_BASE + signal_number))


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Deliver the first signal that arrives during the block after it. A second one is delivered at once."""
    pending_signals: list[int] = []

    with ExitStack() as stack:

        def record_signal(signal_number: int) -> None:
            pending_signals.append(signal_number)
            # The block may be stuck, as in a write to a pipe without a reader.
            if len(pending_signals) > 1:
                stack.close()

        def deliver_signal() -> None:
            if pending_signals:
                signal.raise_signal(pending_signals[0])

        stack.callback(deliver_signal)
        stack.enter_context(handle_stop_signals(record_signal))
        yield
