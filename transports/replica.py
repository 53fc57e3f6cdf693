"""One of several processes that serve the same clients, and what it tells the others.

A message is a sealed JSON object: {"v": 1, "from": replica id, "kind": ..., ...}. One of another
version or kind is ignored, so that replicas of two releases can run side by side.
"""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import trio

from mcpipe.edge.channel import Channel
from mcpipe.edge.endpoint import Endpoint
from mcpipe.edge.settings import Settings
from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.peer import Buckets
from mcpipe.pipeline.request import Result
from mcpipe.protocol import codec, jsonrpc
from mcpipe.protocol.errors import UNAVAILABLE, McpError
from mcpipe.protocol.jsonrpc import Call, Incoming, Json, Reply
from mcpipe.transports.http_io import refusal
from mcpipe.transports.replica_changes import SharedChanges
from mcpipe.transports.replica_rounds import Rounds
from mcpipe.transports.session_store import SessionStore
from mcpipe.transports.sessions import HttpSession, Sessions

_BINDING = b"replica message"


class Cluster(Protocol):
    """What replicas share. While it is out of reach, `is_up` is false and nothing waits for it."""

    @property
    def sessions(self) -> SessionStore: ...

    @property
    def buckets(self) -> Buckets: ...

    @property
    def is_up(self) -> bool: ...

    def joined(
        self, settings: Settings, me: str, receive: Callable[[str], None], back: Callable[[], None]
    ) -> AbstractAsyncContextManager[None]:
        """Pass on the messages for `me` and for all. `back` is called when an outage is over."""

    async def send(self, message: str, to: str | None) -> bool:
        """Send to one replica or to all, and say whether any heard."""


class Replica:
    def __init__(
        self,
        endpoint: Endpoint,
        sessions: Sessions | None,
        cluster: Cluster | None,
        nursery: trio.Nursery,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.buckets = cluster.buckets if cluster else None
        self.has_cluster = cluster is not None
        self._settings = endpoint.settings
        self._sessions = sessions
        self._cluster = cluster
        self._nursery = nursery
        self._changes = SharedChanges(endpoint, self._send)
        self._rounds = Rounds(endpoint, self, self._send, nursery)
        self._warned = False

    @property
    def isolation(self) -> str | None:
        if self._cluster is None:
            return "across workers this needs Redis (--redis)"
        return None if self._cluster.is_up else "Redis is out of reach"

    @contextlib.asynccontextmanager
    async def linked(self) -> AsyncIterator[None]:
        if self._cluster is None:
            yield
            return
        async with self._cluster.joined(
            self._settings, self.id, self._receive, self._changes.resync
        ):
            self._nursery.start_soon(self._changes.publish)
            yield
            await self._rounds.finish()

    async def _send(self, kind: str, fields: Json, to: str | None = None) -> bool:
        if self._cluster is None or not self._cluster.is_up:
            return False
        data = codec.encode({"v": 1, "from": self.id, "kind": kind, **fields})
        return await self._cluster.send(self._settings.seal.close(data, _BINDING), to)

    def _receive(self, sealed: str) -> None:
        if (data := self._settings.seal.open(sealed, _BINDING)) is None:
            if not self._warned:
                logger.error("Another replica has a different secret: give all one MCPIPE_SECRET")
            self._warned = True
            return
        message = codec.decode(data)
        if message["v"] != 1 or message["from"] == self.id:
            return
        if message["kind"] == "changes":
            self._changes.receive(message)
        elif "round" in message:
            self._rounds.receive(message)
        elif self._sessions and (held := self._sessions.held(message.get("session", ""))):
            self._receive_for(held, self._sessions, message)

    def _receive_for(self, held: HttpSession, sessions: Sessions, message: Any) -> None:
        match message["kind"]:
            case "answer":
                answer = jsonrpc.parse(
                    message["reply"].encode(), self._settings.limits.max_depth, 1
                )
                if isinstance(answer, Reply):
                    held.exchange.settle(answer)
            case "cancel":
                held.exchange.cancel(message["id"])
            case "note":
                held.apply(message["key"], message["value"])
            case "ended":
                sessions.close(held)

    async def pass_on(self, held: HttpSession, message: Incoming) -> None:
        """Broadcast a session's answers and cancellations that are for no call here."""
        session = {"session": held.id}
        for each in message if isinstance(message, list) else [message]:
            if type(each) is Reply and each.id not in held.exchange.pending:
                reply = jsonrpc.reply(each.id, each.outcome).decode()
                if not await self._send("answer", {**session, "reply": reply}):
                    raise refusal(
                        503, f"The answer cannot be passed on: {self.isolation}", UNAVAILABLE
                    )
            elif type(each) is Call and each.method == jsonrpc.CANCELLED:
                target = each.params.get("requestId")
                if isinstance(target, int | str) and target not in held.exchange.running:
                    await self._send("cancel", {**session, "id": target})

    async def tell_ended(self, held: HttpSession) -> None:
        await self._send("ended", {"session": held.id})

    async def note(self, session_id: str, key: str, value: str | None) -> None:
        assert self._sessions is not None
        if not await self._send("note", {"session": session_id, "key": key, "value": value}):
            raise McpError(UNAVAILABLE, f"The other workers cannot be told: {self.isolation}")
        await self._sessions.store.note(session_id, key, value)

    async def forward(self, call: Call, channel: Channel, holder: str) -> Result:
        return await self._rounds.forward(call, channel, holder)
