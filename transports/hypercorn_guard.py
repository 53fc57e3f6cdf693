"""What hypercorn 0.18 lacks, added by replacing internal classes; hence the bound on its version.

- On the trio worker an exception in any connection ends the whole server. A non-ASCII
  Sec-WebSocket-Protocol header is enough, before the app runs.
- A write to a stalled reader never ends.
- A connection that the client has closed stays open here until the keep-alive timeout.
- Nothing notices a WebSocket's missing pongs.
- An app hears of shutdown only after its open streams have been cut.

The names are looked up after lifespan startup, so installing there covers the `hypercorn` command.
"""

import contextlib
import socket
import weakref
from typing import Any

import trio
from hypercorn.asyncio import run as on_asyncio_run
from hypercorn.asyncio import tcp_server as on_asyncio
from hypercorn.protocol import h2, h11
from hypercorn.protocol.ws_stream import WSStream
from hypercorn.trio import run as on_trio_run
from hypercorn.trio import tcp_server as on_trio
from hypercorn.utils import check_multiprocess_shutdown_event, raise_shutdown
from wsproto.events import Ping

from mcpipe.pipeline.failures import is_interruption, logger
from mcpipe.transports.websocket import PING

_STALLED_WRITE_MS = 60_000

#: Those to drain when the `hypercorn` command stops this process.
apps: weakref.WeakSet[Any] = weakref.WeakSet()


def free_stalled_writes(sock: Any) -> None:
    """hypercorn shields its writes from cancellation, so only the kernel can end one."""
    with contextlib.suppress(AttributeError, OSError):  # Not Linux, or not TCP.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_WRITE_MS)


class _ClosesAtEnd:
    idle_task: Any

    async def _read_data(self) -> None:
        await super()._read_data()  # type: ignore[misc]
        await self.idle_task.stop()


class _AsyncioConnection(_ClosesAtEnd, on_asyncio.TCPServer):
    pass


class _TrioConnection(_ClosesAtEnd, on_trio.TCPServer):
    async def run(self) -> None:
        free_stalled_writes(getattr(self.stream, "transport_stream", self.stream))
        try:
            await super().run()
        except (Exception, BaseExceptionGroup) as error:
            if is_interruption(error):
                raise
            logger.warning("Dropped an HTTP connection: %.200r", error)
            await trio.aclose_forcefully(self.stream)


class _Pingable(WSStream):
    """Lets an app send a ping, and see whether anything has arrived since."""

    async def _accept(self, message: Any) -> None:
        self._ping = self.scope["extensions"][PING] = {"heard": True}
        await super()._accept(message)

    async def _handle_events(self) -> None:
        self._ping["heard"] = True
        await super()._handle_events()

    async def app_send(self, message: Any) -> None:
        if message and message["type"] == PING:
            await self._send_wsproto_event(Ping())
        else:
            await super().app_send(message)


async def _drain_and_raise_shutdown(trigger: Any) -> None:
    async def triggered() -> None:
        await trigger()
        if getattr(trigger, "func", None) is check_multiprocess_shutdown_event:
            for app in apps:
                app.drain()

    await raise_shutdown(triggered)


def install() -> None:
    for worker, connection in (
        (on_asyncio_run, _AsyncioConnection),
        (on_trio_run, _TrioConnection),
    ):
        vars(worker).update(TCPServer=connection, raise_shutdown=_drain_and_raise_shutdown)
    h11.WSStream = h2.WSStream = _Pingable  # type: ignore[attr-defined]
