"""Change notifications between replicas, so that a listener hears of a change made on any."""

from collections.abc import Awaitable, Callable

import trio

from mcpipe.edge.endpoint import Endpoint
from mcpipe.protocol.jsonrpc import Json
from mcpipe.routing.access import Guard
from mcpipe.routing.catalogue import Change
from mcpipe.routing.mount import Mount
from mcpipe.routing.router import Router

_MAX_UNSENT = 10_000
_RETRY_SECONDS = 0.5


class SharedChanges:
    def __init__(self, endpoint: Endpoint, send: Callable[[str, Json], Awaitable[bool]]) -> None:
        self._hub = endpoint.hub
        self._catalogue = endpoint.service.catalogue
        self._send = send
        self._unsent: dict[object, Json] = {}  # Equal changes merge.
        self._waiter = trio.lowlevel.ParkingLot()

    async def publish(self) -> None:
        self._hub.onward = self._queue
        while True:
            while not self._unsent:
                await self._waiter.park()
            batch, self._unsent = self._unsent, {}
            if not await self._send("changes", {"changes": list(batch.values())}):
                self._unsent = dict(list((batch | self._unsent).items())[:_MAX_UNSENT])
                await trio.sleep(_RETRY_SECONDS)

    def _queue(self, change: Change) -> None:
        # A guard's policy is code. Its scopes, judged by the outermost policy, admit no more.
        guard = change.guard
        owners: set[str | None] = set()
        while guard is not None:
            owners |= {guard.owner} - {None}
            guard = guard.inner
        scopes = None if change.guard is None else tuple(sorted(change.guard.required))
        if len(owners) <= 1 and len(self._unsent) < _MAX_UNSENT:
            limits = {"scopes": scopes, "owner": next(iter(owners), None)}
            key = (change.method, change.params.get("uri"), *limits.values())
            self._unsent[key] = {"method": change.method, "params": change.params, **limits}
            self._waiter.unpark()

    def receive(self, message: Json) -> None:
        _outdate(self._catalogue)
        for each in message["changes"]:
            scopes, policy = each["scopes"], self._catalogue.policy
            guard = (
                None if scopes is None else Guard(frozenset(scopes), policy, None, each["owner"])
            )
            self._hub.deliver(Change(each["method"], each["params"], guard))

    def resync(self) -> None:
        """After an outage, anything may have changed."""
        _outdate(self._catalogue)
        for method, uri in list(self._hub.topics):
            self._hub.deliver(Change(method, {} if uri is None else {"uri": uri}))


def _outdate(catalogue: Router) -> None:
    """Empty every `Cache`, in mounted servers too."""
    catalogue.revision += 1
    for source in catalogue.sources:
        if isinstance(source, Mount):
            _outdate(source.child.catalogue)
