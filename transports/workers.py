"""Several forked workers: kept running, and stopped together.

Each watches a pipe that only the supervisor writes to, so none outlives it, however it ends.
"""

import os
import signal
import sys
import time
from collections.abc import Callable

from mcpipe.pipeline.failures import logger

#: A worker starts with these blocked, and unblocks them once it handles them.
SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGCHLD}
#: The exit status of a worker that failed to start. Another would do no better.
CANNOT_START = 3

_RESTART_SECONDS = 0.5


def supervise(count: int, work: Callable[[int], int], stop_accepting: Callable[[], None]) -> int:
    """Run `work(lifeline)` in `count` processes. Return 0 if all of them ended well."""
    lifeline, held_end = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    running: set[int] = set()
    stopping, failed = False, False
    try:
        while running or not stopping:
            while not stopping and len(running) < count:
                running.add(_fork(work, lifeline, held_end))
            stop = signal.sigwait(SIGNALS) != signal.SIGCHLD
            for pid, status in _reap(running):
                if stop or stopping or status == CANNOT_START:
                    stop, failed = True, failed or status != 0
                else:
                    logger.error("Worker %d ended with status %d; starting another", pid, status)
                    stop = _signalled_within(_RESTART_SECONDS)
            if stop and not stopping:
                stopping = True
                stop_accepting()
                os.write(held_end, b".")
    finally:
        os.close(lifeline)
        os.close(held_end)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return int(failed)


def _signalled_within(seconds: float) -> bool:
    time.sleep(seconds)
    return bool(signal.sigpending() - {signal.SIGCHLD})


def _fork(work: Callable[[int], int], lifeline: int, held_end: int) -> int:
    _flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.close(held_end)
        status = work(lifeline)
    finally:
        _flush()
        os._exit(status)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _reap(running: set[int]) -> list[tuple[int, int]]:
    waited = [os.waitpid(pid, os.WNOHANG) for pid in running]
    running -= {pid for pid, _ in waited}
    return [(pid, os.waitstatus_to_exitcode(status)) for pid, status in waited if pid]
