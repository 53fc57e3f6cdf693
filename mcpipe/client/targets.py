"""From whatever a user points a client at, to a link."""

import contextlib
from collections.abc import AsyncIterator

import trio

from mcpipe.client.link import Link, open_wire_link
from mcpipe.edge.endpoint import open_endpoint
from mcpipe.edge.serve import WireChannel
from mcpipe.pipeline.caller import Identity
from mcpipe.pipeline.limits import Limits
from mcpipe.pipeline.peer import Peer
from mcpipe.pipeline.tasks import background
from mcpipe.server import Server
from mcpipe.transports import memory
from mcpipe.transports.stream import LineWire

Target = Server | trio.abc.Stream


@contextlib.asynccontextmanager
async def open_link(
    target: Target, identity: Identity | None, limits: Limits, fallback: Peer
) -> AsyncIterator[Link]:
    if isinstance(target, Server):
        ours, theirs = memory.pair(
            limits.max_message_bytes, target.settings.limits.max_message_bytes
        )
        async with open_endpoint(target, target.settings) as endpoint, background() as nursery:

            async def serve() -> None:
                with contextlib.closing(theirs):
                    await WireChannel(endpoint, theirs, identity).run()

            nursery.start_soon(serve)
            async with open_wire_link(ours, limits, fallback) as link:
                yield link
    elif identity is not None:
        raise ValueError("identity= works only with a server in this process")
    elif isinstance(target, trio.abc.Stream):
        wire = LineWire(target, target, limits.max_message_bytes)
        async with target, open_wire_link(wire, limits, fallback) as link:
            yield link
    else:
        raise TypeError(f"A client cannot connect to {target!r}")
