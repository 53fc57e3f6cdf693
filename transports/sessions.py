"""The legacy HTTP sessions that this process holds, and their resumable streams."""

import contextlib
import math
import re
import secrets
from collections.abc import Iterator

import attrs
import trio

from mcpipe.edge.channel import LOG_LEVEL, SUBSCRIBED, Session
from mcpipe.edge.exchange import Exchange
from mcpipe.edge.hub import LIST_CHANGES, Hub, Listener
from mcpipe.pipeline.caller import Identity, owner_of
from mcpipe.protocol.errors import LIMIT_EXCEEDED, UNAVAILABLE, McpError
from mcpipe.transports.http_io import refusal
from mcpipe.transports.session_store import SessionRecord, SessionStore
from mcpipe.transports.sse import EventStream

STANDALONE = "0"  # The name of the stream that a GET opens.

_VALID_ID = re.compile(r"[!-~]{1,4096}")
_STREAM_OVERHEAD = 2048  # Bytes counted for each kept stream, however short it is.


class SessionsFull(McpError):
    """Over HTTP this is a 503."""


class HttpSession:
    def __init__(self, session_id: str, record: SessionRecord, listener: Listener) -> None:
        self.id = session_id
        self.record = attrs.evolve(record, notes={})
        self.listener = listener
        self.session = Session(
            record.version, record.capabilities, record.client_info, session_id, listener=listener
        )
        self.exchange = Exchange()
        self.streams: dict[str, EventStream] = {}
        self._users = 0
        self._last_used = trio.current_time()

    @property
    def idle_since(self) -> float:
        return math.inf if self._users else self._last_used

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._last_used = trio.current_time()

    def apply(self, key: str, value: str | None) -> None:
        """Take on what the client has asked of another replica."""
        if key == LOG_LEVEL:
            self.session.log_level = value
        elif key.startswith(SUBSCRIBED) and value is None:
            self.listener.unsubscribe(key.removeprefix(SUBSCRIBED))
        elif key.startswith(SUBSCRIBED):
            with contextlib.suppress(McpError):
                self.listener.subscribe(key.removeprefix(SUBSCRIBED), [])

    def keep(self, stream: EventStream, name: str | None = None) -> None:
        """Make a stream resumable."""
        stream.name = name or secrets.token_hex(4)
        self.streams[stream.name] = stream


class Sessions:
    def __init__(self, store: SessionStore, hub: Hub) -> None:
        self.store = store
        self._hub = hub
        self._limits = hub.limits
        self._held: dict[str, HttpSession] = {}
        self._finished: dict[EventStream, HttpSession] = {}
        self._finished_bytes = 0

    async def open(self, negotiated: Session, identity: Identity | None) -> HttpSession:
        self._check_room()
        record = SessionRecord(
            negotiated.version, negotiated.capabilities, negotiated.client_info, owner_of(identity)
        )
        session_id = await self.store.generate(record)
        if not _VALID_ID.fullmatch(session_id) or session_id in self._held:
            raise ValueError("SessionStore.generate must return a new id of visible ASCII")
        return self._hold(session_id, record, identity)

    async def find(self, session_id: str, identity: Identity | None) -> HttpSession | None:
        """Return a valid session, if it is this caller's."""
        held = self._held.get(session_id)
        if held and self._is_expired(held):
            self.close(held)
        held = self._held.get(session_id)
        record = await self.store.validate(session_id, held.record if held else None)
        held = self._held.get(session_id)
        if record is None and held:
            self.close(held)
        if record is None or record.owner != owner_of(identity):
            return None
        if held is None:
            try:
                held = self._hold(session_id, record, identity)
            except SessionsFull as full:
                raise refusal(503, full.message, full.code) from None
        held.listener.identity = identity
        for key, value in record.notes.items():
            held.apply(key, value)
        return held

    def held(self, session_id: str) -> HttpSession | None:
        return self._held.get(session_id)

    def _hold(self, session_id: str, record: SessionRecord, who: Identity | None) -> HttpSession:
        self._check_room()
        listener = Listener(self._hub, who, LIST_CHANGES.values())
        held = self._held[session_id] = HttpSession(session_id, record, listener)
        return held

    def _check_room(self) -> None:
        if len(self._held) >= self._limits.max_sessions:
            problem = f"The server already has {self._limits.max_sessions} sessions (max_sessions)"
            raise SessionsFull(LIMIT_EXCEEDED, problem)

    async def terminate(self, held: HttpSession) -> bool:
        """End a session for good, if the store allows that."""
        if ended := await self.store.terminate(held.id):
            self.close(held)
        return ended

    def close(self, held: HttpSession) -> None:
        """Forget a session in this process, cancel its calls and end its streams."""
        if self._held.get(held.id) is held:
            del self._held[held.id]
        held.exchange.abort(McpError(UNAVAILABLE, "The session was closed"))
        held.listener.close()
        for stream in list(held.streams.values()):
            self._forget(stream)

    def retire(self, held: HttpSession, stream: EventStream) -> None:
        """Keep a finished stream for as long as `replay_bytes` has room for it."""
        if stream.name in held.streams and not held.exchange.aborted:
            self._finished[stream] = held
            self._finished_bytes += stream.size + _STREAM_OVERHEAD
            while self._finished_bytes > self._limits.replay_bytes:
                self._forget(next(iter(self._finished)))

    def _forget(self, stream: EventStream) -> None:
        if held := self._finished.pop(stream, None):
            self._finished_bytes -= stream.size + _STREAM_OVERHEAD
            del held.streams[str(stream.name)]

    def _is_expired(self, held: HttpSession) -> bool:
        return trio.current_time() - held.idle_since >= self._limits.session_idle_timeout

    async def expire_idle(self) -> None:
        while True:
            await trio.sleep(min(30, self._limits.session_idle_timeout / 4))
            for held in [held for held in self._held.values() if self._is_expired(held)]:
                self.close(held)
