"""Calls over stdio, from a blocking loop that costs far less than any server does."""

import contextlib
import itertools
import os
import select
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from time import perf_counter

import msgspec

from benchmarks.processes import ROOT, running
from benchmarks.work import Sample, Work, WrongReply, percentiles, usage

_PATIENCE_SECONDS = 120


class _Caller:
    def __init__(self, process: subprocess.Popen[bytes], work: Work) -> None:
        self._out, self._in = process.stdin, process.stdout.fileno()
        self._work = work
        self._before, self._after = work.call()
        self._ids = itertools.count(1)
        self._partial = b""
        if handshake := work.handshake():
            self._out.write(handshake[0] + b"\n")
            while not self._replies():
                pass
            self._out.write(handshake[1] + b"\n")

    def _replies(self) -> list[dict]:
        ready = select.select([self._in], [], [], _PATIENCE_SECONDS)[0]
        if not ready or not (chunk := os.read(self._in, 2**16)):
            raise WrongReply("The server exited, or stopped answering")
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        return [message for message in map(msgspec.json.decode, lines) if "id" in message]

    def run(self, in_flight: int, seconds: float) -> list[float]:
        """Keep `in_flight` calls open for a time, and return how long each one took."""
        sent, took, now = {}, [], perf_counter()
        end = now + seconds
        while sent or now <= end:
            if now <= end and (ids := [next(self._ids) for _ in range(in_flight - len(sent))]):
                sent.update(dict.fromkeys(ids, perf_counter()))
                self._out.write(b"".join(b"%b%d%b\n" % (self._before, n, self._after) for n in ids))
            replies = self._replies()
            now = perf_counter()
            for reply in replies:
                self._work.check(reply)
                took.append(now - sent.pop(reply["id"]))
        return took


@contextlib.contextmanager
def calls(
    command: Sequence[str], env: Mapping[str, str], work: Work, in_flight: int, cwd: Path = ROOT
) -> Iterator[Callable[[int], Sample]]:
    with running(command, env, cwd) as process:
        caller = _Caller(process, work)
        caller.run(1, 0)
        caller.run(in_flight, 0.5)

        def measure(seconds: int) -> Sample:
            cpu_before, start = usage(process.pid)[0], perf_counter()
            took = caller.run(in_flight, seconds)
            elapsed, (cpu, rss) = perf_counter() - start, usage(process.pid)
            cpu_us = (cpu - cpu_before) / len(took) * 1e6
            return Sample(len(took) / elapsed, *percentiles(took), cpu_us, rss)

        yield measure


@contextlib.contextmanager
def starts(
    command: Sequence[str], env: Mapping[str, str], work: Work
) -> Iterator[Callable[[int], Sample]]:
    """From the start of a process to its first reply."""

    def measure(seconds: int) -> Sample:
        start = perf_counter()
        with running(command, env) as process:
            _Caller(process, work).run(1, 0)
            took, (cpu, rss) = perf_counter() - start, usage(process.pid)
        return Sample(1 / took, *percentiles([took]), cpu * 1e6, rss)

    measure(0)  # So that bytecode and the file cache are warm.
    yield measure
