"""Standard input and output, kept out of reach of the code that is served."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Iterator

import trio

from mcpipe.transports.stream import LineWire

_claimed: list[tuple[int, int]] = []


@contextlib.contextmanager
def claim() -> Iterator[tuple[int, int]]:
    """Move stdin and stdout to private descriptors, for as long as the outermost claim lasts.

    Descriptor 0 then reads nothing and 1 writes to stderr, so neither a stray `print()` nor a child
    process can touch the protocol's stream. What `print()` has buffered so far goes to stderr too.
    """
    if _claimed:
        yield _claimed[0]
        return
    source, sink = os.dup(0), os.dup(1)
    blocking = os.get_blocking(source), os.get_blocking(sink)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    _claimed.append((source, sink))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield source, sink
    finally:
        _claimed.clear()
        sys.stdout.flush()
        for private, public in ((source, 0), (sink, 1)):
            os.set_blocking(private, blocking[public])
            os.dup2(private, public)
            os.close(private)


@contextlib.asynccontextmanager
async def open_stdio(max_message_bytes: int) -> AsyncIterator[LineWire]:
    with claim() as (source, sink):
        async with (
            trio.lowlevel.FdStream(os.dup(source)) as reader,
            trio.lowlevel.FdStream(os.dup(sink)) as writer,
        ):
            yield LineWire(reader, writer, max_message_bytes)
