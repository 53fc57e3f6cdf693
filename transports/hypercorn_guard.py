"""Keeps one bad connection from ending hypercorn's trio worker.

In hypercorn 0.18 an exception in any connection reaches the server's nursery; a non-ASCII
Sec-WebSocket-Protocol header is enough, before the app runs. This replaces an internal class, which
is why pyproject.toml bounds hypercorn's version. The name is looked up after lifespan startup, so
an app that installs the guard there also covers plain `hypercorn -k trio`.
"""

import contextlib
import socket

import hypercorn.trio.run
import trio
from hypercorn.trio.tcp_server import TCPServer

from mcpipe.pipeline.failures import is_interruption, logger

# hypercorn shields its writes from cancellation, so only the kernel can free one that is stalled.
_STALLED_WRITE_MS = 60_000


class _Contained(TCPServer):
    async def run(self) -> None:
        stream = getattr(self.stream, "transport_stream", self.stream)
        with contextlib.suppress(AttributeError, OSError):  # Not Linux, or not TCP.
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_WRITE_MS)
        try:
            await super().run()
        except (Exception, BaseExceptionGroup) as error:
            if is_interruption(error):
                raise
            logger.warning("Dropped an HTTP connection: %.200r", error)
            await trio.aclose_forcefully(self.stream)


def install() -> None:
    hypercorn.trio.run.TCPServer = _Contained  # type: ignore[attr-defined]
