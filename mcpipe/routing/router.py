"""The end of a server's chain: finds what a request names, checks its scopes, and calls it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol, TypeAlias

import attrs

from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.lifespan import Lifespan
from mcpipe.pipeline.request import Middleware, Request, Result
from mcpipe.protocol.errors import UNAVAILABLE, Forbidden, McpError, ToolError, quoted
from mcpipe.protocol.jsonrpc import Json
from mcpipe.routing import names
from mcpipe.routing.access import JUDGED, OVERDUE, Policy, check_as_judged, permits
from mcpipe.routing.catalogue import Catalogue, Entry, Source
from mcpipe.routing.methods import CORE, METHODS, RESOURCES, TEMPLATES, TOOLS, Kind, Method, Route

# Serves a method on this server. It gets the request's target; a listing has none.
Responder: TypeAlias = Callable[[Request, Any], Awaitable[Result]]

#: A list under this key of `Request.state` gets (request, source, error) for each failed share.
LEFT_OUT = "mcpipe.left_out"
#: A dict under this key holds what sources have answered, for as long as that can be relied on.
LOOKED_UP = "mcpipe.looked_up"

_CACHE_HINTS = {"ttlMs", "cacheScope"}
_FLAGS = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
}


class Service(Protocol):
    """What can be served or mounted: a handler with a catalogue and a lifespan."""

    name: str
    catalogue: Router
    lifespan: Lifespan
    middleware: tuple[Middleware, ...]

    def __call__(self, request: Request) -> Awaitable[Result]: ...


class Router(Catalogue):
    def __init__(self, owner: Service, policy: Policy, cache_ttl: float) -> None:
        super().__init__()
        self.owner = owner
        self.policy = policy
        self.cache_ttl = cache_ttl
        self.methods = dict(CORE)
        self.responders: dict[str, Responder] = {}
        self.declared: Json = {}  # Capabilities that do not follow from the entries.
        self.sources: list[Source] = []
        self._by_prefix: dict[str | None, list[Source]] = {}

    def extend(self, method: Method) -> None:
        """Add a row to the method table, here and on every server above."""
        if self.methods.setdefault(method.name, method) is method:
            for watcher in list(self.watchers):
                watcher.extended(method)

    def add_source(self, source: Source) -> None:
        self.sources.append(source)
        self._by_prefix.setdefault(source.prefix, []).append(source)

    def remove_source(self, source: Source) -> None:
        self.sources.remove(source)
        self._by_prefix[source.prefix].remove(source)
        if not self._by_prefix[source.prefix]:
            del self._by_prefix[source.prefix]
        for entry in self.claims():
            if entry.via is source:
                self.drop(entry)

    def entered(self, request: Request) -> Request:
        """Return `request` as this server sees it: with this catalogue, and implied scopes."""
        identity = request.identity
        if identity is not None and self.policy.implied is not None:
            identity = attrs.evolve(identity, scopes=self.policy.expand(identity.scopes))
        return request.replace(catalogue=self, identity=identity)

    def call(self, request: Request) -> Awaitable[Result]:
        return self.owner(request.replace(catalogue=self))

    def dispatch(self, request: Request) -> Awaitable[Result]:
        method = self.methods.get(request.method)
        if method is None:
            if responder := self.responders.get(request.method):
                return responder(request, None)
            method = Method(name=request.method)
        if method.lists is not None:
            return self._list(method, method.lists, request)
        route, name = method.target(request.params)
        entry = self._held[route.kind].get(name)
        if entry is None or entry.guard is not None:
            return self._admit_and_serve(method, route, name, request)
        return self._serve(method, route, entry, request)

    async def _admit_and_serve(
        self, method: Method, route: Route, name: str, request: Request
    ) -> Result:
        try:
            entry = await self._admit(route.kind, name, request)
        except McpError:
            if request.id is None:  # A notification that nobody wants is no failure.
                return {}
            raise
        return await self._serve(method, route, entry, request)

    def _serve(
        self, method: Method, route: Route, entry: Entry, request: Request
    ) -> Awaitable[Result]:
        if JUDGED in request.state and entry.kind is TOOLS:
            check_as_judged(entry.definition, request)
        if OVERDUE in request.state and not (entry.via and entry.via.has_chain):
            raise request.state[OVERDUE]
        if entry.via is not None:
            if entry.via.per_identity and request.identity is None:
                request.peer.no_cache()
            return entry.via.forward(method, route, entry, request)
        if (responder := self.responders.get(method.name)) is None:
            raise METHODS.unknown(method.name)
        return responder(request, entry)

    def peek(self, request: Request) -> Entry | None:
        try:
            route, name = self.methods[request.method].target(request.params)
        except (KeyError, McpError):
            return None
        found = self._held[route.kind].get(name)
        return found or request.state.get((self, route.kind, name, request.identity))

    async def find(self, request: Request) -> Entry:
        method = self.methods.get(request.method) or Method(name=request.method)
        route, name = method.target(request.params)
        return await self._admit(route.kind, name, request)

    async def _admit(self, kind: Kind, name: str, request: Request) -> Entry:
        entry = await self.resolve(kind, name, request)
        if entry is None:
            raise kind.unknown(name)
        if entry.guard and not permits(entry.guard, request.identity):
            raise kind.unknown(name) if entry.guard.hides else Forbidden(entry.guard.required)
        return entry

    async def resolve(self, kind: Kind, name: str, request: Request) -> Entry | None:
        """Look a name up, whatever its scopes: in the catalogue, then in templates and sources."""
        if entry := self._held[kind].get(name):
            return entry
        # The edge, a parent and a gate look before all middleware has run, and the application's
        # own may yet change what a provider answers.
        looked_up = request.state.setdefault(LOOKED_UP, {})
        if not all(getattr(layer, "transparent", False) for layer in self.owner.middleware):
            looked_up.clear()
        memo = (self, kind, name, request.identity)
        if memo not in looked_up:
            looked_up[memo] = request.state[memo] = await self._search(kind, name, request)
        found: Entry | None = request.state[memo]
        return found

    async def _search(self, kind: Kind, name: str, request: Request) -> Entry | None:
        prefixes = names.possible_prefixes(kind, name)
        prefixed = [source for source in self.sources if source.prefix] if prefixes is None else []
        for prefix in prefixes or ():
            prefixed += self._by_prefix.get(prefix, ())
        entry = None
        if prefixes is not None:
            entry = await _first(prefixed, kind, name, request)
        if entry is None and kind is RESOURCES:
            entry = next(self._templates_for(name), None)
        if entry is None:
            entry = await _first(self._by_prefix.get(None, []), kind, name, request)
        if entry is None and prefixes is None and kind is not METHODS:
            entry = await _first(prefixed, kind, name, request)
        return entry

    def _templates_for(self, uri: str) -> Iterator[Entry]:
        for entry in self.entries(TEMPLATES):
            if entry.item is not None and entry.item.matches(uri):
                yield entry

    def resource_at(self, uri: str) -> Entry | None:
        """Return the resource, or else this server's own template, that serves `uri`."""
        return self.get(RESOURCES, uri) or next(self._templates_for(uri), None)

    async def _list(self, method: Method, kind: Kind, request: Request) -> Result:
        own = [entry for entry in self.entries(kind) if entry.item is not None]
        items = [entry.definition for entry in own if permits(entry.guard, request.identity)]
        public = not any(entry.guard for entry in own)
        ttl = int(self.cache_ttl * 1000)
        result: Result = {}
        if responder := self.responders.get(method.name):
            result = await responder(request, None)
            items += result.get(kind.field, ())
        taken = {entry.name for entry in own}
        for source in list(self.sources):
            share = await self._share(source, method, request)
            public = public and share.get("cacheScope") == "public"
            ttl = min(ttl, share.get("ttlMs", ttl))
            result = {key: share[key] for key in share.keys() - _CACHE_HINTS} | result
            for item in share.get(kind.field, ()):
                if kind.key is not None:
                    holder = self.get(kind, name := item[kind.key])
                    if name in taken or (holder is not None and holder.via is not source):
                        continue
                    taken.add(name)
                items.append(item)
        result = {**result, kind.field: items}
        if method.cacheable:
            result |= {"ttlMs": ttl, "cacheScope": "public" if public else "private"}
        return result

    async def _share(self, source: Source, method: Method, request: Request) -> Result:
        if source.per_identity and request.identity is None:
            request.peer.no_cache()
        try:
            return await source.listing(method, request)
        except Exception as error:  # One failing child must not take the others' entries with it.
            request.peer.no_cache()
            request.state.get(LEFT_OUT, []).append((request, source, error))
            expected = isinstance(error, McpError | ToolError)
            down = isinstance(error, McpError) and error.code == UNAVAILABLE  # Already reported.
            logger.log(
                logging.DEBUG if down else logging.WARNING,
                "%s of %r leaves out %s: %s",
                *(method.name, self.owner.name, source, quoted(str(error))),
                exc_info=not expected,
            )
            return {"ttlMs": 0}

    async def capabilities(self, request: Request) -> Json:
        found: Json = {"logging": {}}
        for kind, entries in list(self._held.items()):
            if entries and kind.capability:
                found |= capabilities_for(kind)
        for source in list(self.sources):
            found = merged(found, await source.capabilities(request))
        return merged(found, self.declared)


def capabilities_for(kind: Kind) -> Json:
    """Return the capabilities of a server that has entries of this kind."""
    if kind.capability is None:
        return {}
    completes = kind is TEMPLATES or kind.capability == "prompts"
    return {kind.capability: _FLAGS[kind.capability]} | ({"completions": {}} if completes else {})


def merged(one: Json, other: Json) -> Json:
    """Join two sets of capabilities. A flag is set if either sets it."""
    both = dict(one)
    for key, value in other.items():
        mine = both.get(key)
        deep = isinstance(mine, dict) and isinstance(value, dict)
        both[key] = merged(both[key], value) if deep else mine or value
    return both


async def _first(sources: list[Source], kind: Kind, name: str, request: Request) -> Entry | None:
    """Ask sources in turn. One that guesses, or cannot tell, decides only if none has the name."""
    doubt = guess = None
    for source in list(sources):
        try:
            if (entry := await source.resolve(kind, name, request)) and not entry.guessed:
                return entry
            guess = guess or entry
        except McpError as error:
            doubt = doubt or error
    if doubt and not guess:
        raise doubt
    return guess
