"""A link carries a client's messages to one server. It knows nothing of eras."""

import contextlib
from collections.abc import AsyncIterator

import trio

from mcpipe.edge.connection import Connection, Wire
from mcpipe.pipeline import failures
from mcpipe.pipeline.limits import Limits
from mcpipe.pipeline.peer import QUESTIONS, Peer
from mcpipe.pipeline.request import Result
from mcpipe.pipeline.tasks import background
from mcpipe.protocol import errors, jsonrpc, versions
from mcpipe.protocol.errors import McpError, ToolError
from mcpipe.protocol.jsonrpc import Call, Incoming, Json, RequestId
from mcpipe.routing.methods import METHODS

PROGRESS = "notifications/progress"
LOG = "notifications/message"
LISTEN = "subscriptions/listen"


class Link:
    async def request(self, method: str, params: Json, peer: Peer) -> Result:
        """Send a request and return its result. What the server says about it goes to `peer`."""
        raise NotImplementedError

    async def notify(self, method: str, params: Json) -> None:
        raise NotImplementedError

    async def lost(self) -> McpError:
        """Wait until the link can carry no more, and return why."""
        raise NotImplementedError


def with_token(params: Json, request_id: RequestId) -> Json:
    """Where progress is wanted, make its token the request's id, which no other request has."""
    meta = params.get("_meta")
    if meta is None or "progressToken" not in meta:
        return params
    return {**params, "_meta": {**meta, "progressToken": request_id}}


async def answer(call: Call, peer: Peer) -> Result | McpError:
    """Serve a request that a legacy server sent us."""
    try:
        if call.method in QUESTIONS:
            return await peer.ask(call.method, call.params)
        return {} if call.method == "ping" else METHODS.unknown(call.method)
    except Exception as error:
        public = failures.intended(error) or failures.mask(error, call.method, expose=False)[0]
        if isinstance(public, ToolError) or public.code == errors.MISSING_CAPABILITY:
            return McpError(errors.FAILED, public.message)
        return public


class WireLink(Link):
    """Over a two-way connection. `fallback` gets the messages that belong to no one request."""

    def __init__(self, wire: Wire, limits: Limits, fallback: Peer) -> None:
        self.connection = Connection(wire, self._serve, limits)
        self._exchange = self.connection.exchange
        self._fallback = fallback
        self._peers: dict[RequestId, Peer] = {}

    async def request(self, method: str, params: Json, peer: Peer) -> Result:
        with self._exchange.open(self.connection) as pending:
            if method != LISTEN:
                self._peers[pending.id] = peer
            try:
                await pending.send(method, with_token(params, pending.id))
                while isinstance(message := await pending.next(), Call):
                    await peer.notify(message.method, message.params)
                return message
            finally:
                self._peers.pop(pending.id, None)

    async def notify(self, method: str, params: Json) -> None:
        await trio.lowlevel.checkpoint()
        self.connection.post(jsonrpc.notification(method, params))
        await self.connection.flush()

    async def lost(self) -> McpError:
        await self.connection.ended.wait()
        return self._exchange.deaf or McpError(errors.UNAVAILABLE, "The connection was closed")

    async def _serve(self, message: Incoming) -> bytes | None:
        if not isinstance(message, Call):
            failures.logger.warning("Ignored a line from the server: %.200r", message)
        elif message.id is None:
            await self._notified(message)
        else:
            return await self._asked(message, message.id)
        return None

    def _only_call(self) -> RequestId | None:
        """Logs and questions name no request, so they are attributed only when one is open."""
        return next(iter(self._peers)) if len(self._peers) == 1 else None

    async def _notified(self, call: Call) -> None:
        owner = call.params.get("_meta", {}).get(versions.SUBSCRIPTION_KEY)
        if call.method == PROGRESS:
            owner = call.params.get("progressToken")
        elif call.method == LOG:
            owner = self._only_call()
        if jsonrpc.is_id(owner) and (pending := self._exchange.pending.get(owner)):
            pending.relate(call)
        elif call.method != jsonrpc.CANCELLED:
            await self._fallback.notify(call.method, call.params)

    async def _asked(self, call: Call, request_id: RequestId) -> bytes | None:
        owner = self._only_call()
        peer = self._fallback if owner is None else self._peers[owner]
        try:
            with trio.CancelScope() as self._exchange.running[request_id]:
                return jsonrpc.reply(request_id, await answer(call, peer))
            return None
        finally:
            self._exchange.running.pop(request_id, None)


@contextlib.asynccontextmanager
async def open_wire_link(wire: Wire, limits: Limits, fallback: Peer) -> AsyncIterator[WireLink]:
    link = WireLink(wire, limits, fallback)
    async with background() as nursery:
        nursery.start_soon(link.connection.run)
        try:
            yield link
        finally:
            link.connection.stop(McpError(errors.UNAVAILABLE, "The client is closed"))
