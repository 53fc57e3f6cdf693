"""A request on its way through the chain, and the chain itself."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import attrs

from mcpipe.pipeline.caller import HttpRequest, Identity
from mcpipe.pipeline.peer import Peer
from mcpipe.protocol.jsonrpc import Json, RequestId

Result: TypeAlias = dict[str, Any]


class Target(Protocol):
    """The tool, resource or prompt that a request names."""

    @property
    def definition(self) -> Json:
        """As it is listed."""

    @property
    def source(self) -> str | None:
        """The mounts that it came through, joined by "/"; None for the server's own."""

    def arguments(self, request: "Request") -> Json:
        """Return a tool call's arguments as the tool will get them: converted and checked."""


class Catalogue(Protocol):
    """What the server whose chain is running has on offer."""

    @property
    def revision(self) -> int:
        """Rises with every change that the server announces."""

    def peek(self, request: "Request") -> Target | None:
        """Return the request's target if it is known without waiting. Checks no scope."""

    async def find(self, request: "Request") -> Target:
        """Return the request's target, or raise what the call would: unknown, or forbidden."""

    def call(self, request: "Request") -> Awaitable[Result]:
        """Run a request through the server's whole chain."""


class Crossing(Protocol):
    """A mount that a request has passed."""

    def tool_outside(self, name: str) -> str | None:
        """Return what the parent calls the child's tool, or None if it does not show it."""


@attrs.frozen(slots=False, eq=False)  # Without slots, both creating and copying one are faster.
class Request:
    """A request or, where `id` is None, a notification. Change one with `replace`."""

    method: str
    params: Json = attrs.Factory(dict)
    id: RequestId | None = None
    identity: Identity | None = None
    client_capabilities: Mapping[str, Any] = attrs.Factory(dict)
    client_info: Mapping[str, Any] | None = None
    session_id: str | None = attrs.field(default=None, repr=False)
    http: HttpRequest | None = None
    peer: Peer = attrs.field(factory=Peer, repr=False)
    catalogue: Catalogue | None = attrs.field(default=None, repr=False)
    #: Shared by every middleware, mount and handler that the request passes.
    state: dict[Any, Any] = attrs.field(factory=dict, repr=False)
    #: Under a mount: that mount, and the request as the parent had it.
    came_from: "tuple[Crossing, Request] | None" = attrs.field(default=None, repr=False)

    @property
    def meta(self) -> Json:
        """The request's `_meta`."""
        return self.params.get("_meta") or {}

    @property
    def name(self) -> str | None:
        """The name of the tool or prompt, or the URI, that the request is about."""
        params = self.params  # A stray key must not stand in for the one that routes the request.
        by_uri = "uri" in params and self.method not in ("tools/call", "prompts/get")
        name = params["uri"] if by_uri else params.get("name")
        return name if isinstance(name, str) else None

    @property
    def arguments(self) -> Json:
        """The arguments of a tool call or a prompt, as they were sent."""
        return self.params.get("arguments") or {}

    @property
    def is_notification(self) -> bool:
        """Whether no reply is due."""
        return self.id is None

    @property
    def call_id(self) -> str:
        """Names the call: the same in every round of its questions."""
        return self.peer.call_id

    @property
    def round(self) -> int:
        """Which run of the call this is, from 1."""
        return self.peer.round

    def outward(self, tool: str) -> str | None:
        """Return a tool's name on the outermost server, or None if a mount leaves it out."""
        if self.came_from is None:
            return tool
        mount, outer = self.came_from
        name = mount.tool_outside(tool)
        return None if name is None else outer.outward(name)

    def root(self, inner: "Request") -> Awaitable[Result]:
        """Run `inner` through the outermost server's chain, as the caller whom that server saw."""
        if self.came_from is not None:
            return self.came_from[1].root(inner)
        if self.catalogue is None:
            raise RuntimeError("This request is not being served by a server")
        return self.catalogue.call(inner.replace(identity=self.identity, came_from=None))

    def replace(self, **changes: Any) -> "Request":
        """Return a copy with these fields changed."""
        copy = object.__new__(Request)  # Several times faster than `attrs.evolve`.
        object.__setattr__(copy, "__dict__", fields := self.__dict__ | changes)
        if len(fields) != len(self.__dict__):
            raise TypeError(f"Request has no field {fields.keys() - self.__dict__.keys()}")
        return copy


Handler: TypeAlias = Callable[[Request], Awaitable[Result]]
Middleware: TypeAlias = Callable[[Request, Handler], Awaitable[Result]]


def chain(middleware: Sequence[Middleware], handler: Handler) -> Handler:
    """Wrap `handler` in `middleware`, the first outermost."""
    for layer in reversed(middleware):
        handler = _wrap(layer, handler)
    return handler


def _wrap(layer: Middleware, call_next: Handler) -> Handler:
    return lambda request: layer(request, call_next)
