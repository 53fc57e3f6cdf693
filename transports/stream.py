"""A message a line, over any trio stream."""

import codecs
import os
import select
import stat

import trio

from mcpipe.protocol import jsonrpc
from mcpipe.protocol.jsonrpc import Frame

_CHUNK = 64 * 1024
_BLANK = b" \t\r" + codecs.BOM_UTF8


class LineWire:
    def __init__(
        self, source: trio.abc.ReceiveStream, sink: trio.abc.SendStream, max_message_bytes: int
    ) -> None:
        self._source = source
        self._sink = sink
        self._limit = max_message_bytes
        self._partial = bytearray()
        self._skipping = False  # Through the rest of a line that was refused as too long.
        fd = sink.fileno() if isinstance(sink, trio.lowlevel.FdStream) else None
        self._pipe = sink if fd is not None and stat.S_ISFIFO(os.fstat(fd).st_mode) else None

    async def receive(self) -> list[Frame]:
        while chunk := bytes(await self._source.receive_some(_CHUNK)):
            if messages := self._split(chunk):
                return messages
        return self._split(b"\n")

    def _split(self, chunk: bytes) -> list[Frame]:
        *lines, rest = chunk.split(b"\n")
        if lines and (self._partial or self._skipping):
            lines[0] = b"" if self._skipping else bytes(self._partial) + lines[0]
            self._partial.clear()
            self._skipping = False
        messages: list[Frame] = [
            line if self._fits(line) else jsonrpc.oversize(self._limit, line)
            for line in lines
            if line.lstrip(_BLANK)
        ]
        if rest and not self._skipping:
            self._partial += rest
            if not self._fits(self._partial):
                messages.append(jsonrpc.oversize(self._limit, bytes(self._partial[:256])))
                self._partial.clear()
                self._skipping = True
        return messages

    def _fits(self, line: bytes | bytearray) -> bool:
        return len(line) <= self._limit or len(line) - line.endswith(b"\r") <= self._limit

    async def send(self, messages: list[bytes]) -> None:
        await self._sink.send_all(b"\n".join([*messages, b""]))

    def offer(self, message: bytes) -> bool:
        """A pipe takes a short write whole or not at all."""
        if self._pipe is None or len(message) >= select.PIPE_BUF:
            return False
        try:
            return os.write(self._pipe.fileno(), message + b"\n") > 0  # type: ignore[attr-defined]
        except OSError:
            return False
