"""The open requests between two parties, in both directions, by id."""

import itertools
from collections import deque
from typing import Protocol

import trio

from mcpipe.pipeline.failures import fresh
from mcpipe.protocol import jsonrpc
from mcpipe.protocol.errors import McpError
from mcpipe.protocol.jsonrpc import Call, Json, Reply, RequestId

_MAX_RELATED = 10_000


class Outlet(Protocol):
    def post(self, data: bytes) -> None:
        """Queue a message. Never waits."""

    async def flush(self) -> None:
        """Wait until the queue has room again."""


class Pending:
    """A request that we sent. As a context manager, it tells the other side if we give up."""

    def __init__(self, exchange: "Exchange", outlet: Outlet, request_id: RequestId) -> None:
        self.id = request_id
        self.outcome: Json | McpError | None = None
        self._exchange = exchange
        self._outlet = outlet
        self._sent = False
        self._related: deque[Call] = deque(maxlen=_MAX_RELATED)
        self._waiter = trio.lowlevel.ParkingLot()

    def __enter__(self) -> "Pending":
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._exchange.pending.pop(self.id, None) and self._sent:
            self._outlet.post(jsonrpc.notification(jsonrpc.CANCELLED, {"requestId": self.id}))

    async def send(self, method: str, params: Json) -> None:
        await self._outlet.flush()
        self._outlet.post(jsonrpc.request(self.id, method, params))
        self._sent = method != "initialize"  # The protocol forbids cancelling that one.

    def relate(self, notification: Call) -> None:
        self._related.append(notification)
        self._waiter.unpark()

    def settle(self, outcome: Json | McpError) -> None:
        self.outcome = outcome
        self._waiter.unpark()

    async def next(self) -> Call | Json:
        """Return the next related notification or, after the last one, the result."""
        while not self._related:
            if isinstance(self.outcome, McpError):
                raise self.outcome
            if self.outcome is not None:
                return self.outcome
            await self._waiter.park()
        return self._related.popleft()


class Exchange:
    def __init__(self) -> None:
        self.running: dict[RequestId, trio.CancelScope] = {}
        self.pending: dict[RequestId, Pending] = {}
        #: Why no reply can come any more, and why nothing more is served.
        self.deaf: McpError | None = None
        self.aborted: McpError | None = None
        self._ids = itertools.count(1)

    def open(self, outlet: Outlet, request_id: RequestId | None = None) -> Pending:
        if self.deaf:
            raise fresh(self.deaf)
        pending = Pending(self, outlet, request_id or next(self._ids))
        self.pending[pending.id] = pending
        return pending

    def settle(self, reply: Reply) -> bool:
        """Hand a reply to whoever waits for it, and say whether anyone did."""
        pending = None if reply.id is None else self.pending.pop(reply.id, None)
        if pending:
            pending.settle(reply.outcome)
        return pending is not None

    def cancel(self, request_id: object) -> bool:
        """Stop a running request, which then gets no reply. Say whether it was running here."""
        scope = self.running.pop(request_id, None) if isinstance(request_id, int | str) else None
        if scope:
            scope.cancel()
        return scope is not None

    def hang_up(self, reason: McpError) -> None:
        """Fail every request that waits for a reply, now or later."""
        self.deaf = self.deaf or reason
        for request_id in list(self.pending):
            self.pending.pop(request_id).settle(fresh(self.deaf))

    def abort(self, reason: McpError) -> None:
        """Hang up, and stop every running request. Each is answered with `reason`."""
        self.aborted = self.aborted or reason
        for scope in self.running.values():
            scope.cancel()
        self.hang_up(reason)
