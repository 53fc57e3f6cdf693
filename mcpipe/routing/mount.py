"""Mounting: rename the request, call the child like any handler, rename what comes back."""

from __future__ import annotations

import copy
import fnmatch
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, TypeAlias
from urllib.parse import unquote

import attrs

from mcpipe.pipeline.caller import scope_set
from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.request import Request, Result
from mcpipe.protocol.errors import RESOURCE_NOT_FOUND, McpError, ResourceNotFound
from mcpipe.protocol.jsonrpc import Json
from mcpipe.routing import names
from mcpipe.routing.access import Guard, permits
from mcpipe.routing.catalogue import Change, Entry, Source, Watcher
from mcpipe.routing.methods import BY_METHOD, PROMPTS, RESOURCES, TOOLS, Kind, Method, Route
from mcpipe.routing.router import Router, Service, capabilities_for

OnCollision: TypeAlias = Literal["error", "skip", "replace"]


@attrs.frozen(kw_only=True)
class Rules:
    """Which of a child's entries a parent shows, under what names, and to whom."""

    prefix: str | None = attrs.field()
    include: Collection[str] | None = attrs.field(default=None)
    exclude: Collection[str] = attrs.field(default=())
    rename: Mapping[str, str] = attrs.Factory(dict)
    scopes: frozenset[str] = attrs.field(default=(), converter=scope_set)
    on_collision: OnCollision = attrs.field(
        default="error", validator=attrs.validators.in_(("error", "skip", "replace"))
    )

    @prefix.validator
    def _check_prefix(self, _: object, prefix: str | None) -> None:
        if prefix is not None and not names.PREFIX.fullmatch(prefix):
            raise ValueError(f"The prefix {prefix!r} must be 1 to 64 letters, digits, '_' or '-'")

    @include.validator
    @exclude.validator
    def _check_patterns(self, field: attrs.Attribute[object], patterns: object) -> None:
        if isinstance(patterns, str):
            raise TypeError(f"{field.name}= takes a list of names, such as [{patterns!r}]")

    def shows(self, *names: str) -> bool:
        """Judge an entry by its name or, where a template matched a URI, by both."""
        if self.include is not None and not any(_matches(name, self.include) for name in names):
            return False
        if not self.exclude:
            return True
        # A template reads "secre%74" and "secret?x" as "secret".
        plain = (unquote(name.partition("?")[0]) for name in names)
        return not any(_matches(name, self.exclude) for name in (*names, *plain))

    def outward(self, kind: Kind, name: str) -> str:
        if kind.naming == "name" and name in self.rename:
            return self.rename[name]
        return name if self.prefix is None else names.add_prefix(kind, self.prefix, name)

    def inward(self, kind: Kind, name: str) -> str | None:
        inner = name if self.prefix is None else names.strip_prefix(kind, self.prefix, name)
        if kind.naming == "name":
            inner = next((old for old, new in self.rename.items() if new == name), inner)
        return inner if inner is not None and self.outward(kind, inner) == name else None


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


class Mount(Source, Watcher):
    """A child under a parent. `view` is the child's catalogue or, for an import, a copy of it."""

    has_chain = True

    def __init__(self, parent: Router, child: Service, view: Router, rules: Rules) -> None:
        self.parent = parent
        self.child = child
        self.view = view
        self.rules = rules
        self.prefix = None if rules.rename else rules.prefix
        self._label = rules.prefix or child.name
        self._guard = parent.policy.guard(rules.scopes)
        self._watches: list[tuple[Router, Watcher]] = []

    def __str__(self) -> str:
        return f"the mount {self._label!r}"

    def attach(self) -> None:
        """Put the child's entries in the parent's catalogue: all of them, or none."""
        if self.child.lifespan.contains(self.parent.owner.lifespan):
            raise ValueError(f"Mounting {self.child.name!r} here would make a cycle")
        entries = [lifted for entry in self.view.entries() if (lifted := self._lift(entry))]
        if self.rules.on_collision == "error":
            self._refuse_collisions(entries)
        self._warn_of_unused_rules()
        self.parent.add_source(self)
        for method in list(self.view.methods.values()):
            self.parent.extend(method)
        for entry in entries:
            self._put(entry)
        for mount in self._in_charge_of():
            self.parent.owner.lifespan.add(mount.child.lifespan)
            self._watches.append((mount.view, mount))
            if mount.view is not mount.child.catalogue:
                self._watches.append((mount.child.catalogue, _Announcements(mount)))
        for router, watcher in self._watches:
            router.watchers.append(watcher)
        self._announce_computed()

    def detach(self) -> None:
        for router, watcher in self._watches:
            router.watchers.remove(watcher)
        self.parent.remove_source(self)
        for mount in self._in_charge_of():
            self.parent.owner.lifespan.remove(mount.child.lifespan)
        self._announce_computed()

    def computed(self) -> list[Kind]:
        return [kind for source in self.view.sources for kind in source.computed()]

    def _announce_computed(self) -> None:
        for changed in dict.fromkeys(kind.changed for kind in self.computed()):
            self.parent.announce(Change(str(changed), guard=self._guard))

    def _in_charge_of(self) -> list[Mount]:
        """This mount and, for an import, the copied mounts below it, which nobody else keeps."""
        found = [self]
        if self.view is not self.child.catalogue:
            for source in self.view.sources:
                found += source._in_charge_of() if isinstance(source, Mount) else ()
        return found

    def _refuse_collisions(self, entries: list[Entry]) -> None:
        seen: dict[tuple[Kind, str], Entry] = {}
        for entry in entries:
            holder = self.parent.get(entry.kind, entry.name) or seen.get((entry.kind, entry.name))
            if holder is not None:
                raise ValueError(
                    f"Cannot mount {self.child.name!r}: {self._collision(holder)}. Give it another "
                    "prefix, rename or exclude the entry, or set on_collision."
                )
            seen[entry.kind, entry.name] = entry

    def _collision(self, holder: Entry) -> str:
        origin = holder.via or repr(self.parent.owner.name)
        return f"the {holder.kind.noun} {holder.name!r} already comes from {origin}"

    def _warn_of_unused_rules(self) -> None:
        offered = [entry.name for entry in self.view.entries()]
        if not self.view.sources:  # Otherwise there may be names that nobody knows yet.
            for pattern in (*(self.rules.include or ()), *self.rules.exclude, *self.rules.rename):
                if not any(_matches(name, [pattern]) for name in offered):
                    logger.warning("%r matches nothing in %s", pattern, self)

    def _put(self, entry: Entry) -> None:
        if entry.kind is TOOLS and entry.name != entry.inner:
            names.warn_if_risky(entry.name)
        self.parent.put(entry, displace=self.rules.on_collision == "replace")

    def _lift(self, entry: Entry, inner: str | None = None) -> Entry | None:
        """Return a child's entry as the parent sees it, or None if the rules leave it out."""
        if not self.rules.shows(entry.name, inner or entry.name):
            return None
        name = self.rules.outward(entry.kind, entry.name)
        key = entry.kind.key
        return Entry(
            entry.kind,
            name,
            {**entry.definition, key: name} if key else entry.definition,
            via=self,
            inner=inner or entry.name,
            guard=self._around(entry.guard),
            source=f"{self._label}/{entry.source}" if entry.source else self._label,
            checker=entry.checker,
            guessed=entry.guessed,
        )

    def tool_outside(self, name: str) -> str | None:
        outside = self.rules.outward(TOOLS, name)
        holder = self.parent.get(TOOLS, outside)
        return outside if self.rules.shows(name) and (not holder or holder.via is self) else None

    def _around(self, guard: Guard | None) -> Guard | None:
        return self.parent.policy.guard(self.rules.scopes, guard)

    # The child's catalogue tells us of its changes.

    def replaced(self, old: Entry | None, new: Entry | None) -> None:
        if new is None:
            if old is not None and (gone := self._lift(old)):
                self.parent.drop(gone)
        elif entry := self._lift(new):
            holder = self.parent.get(entry.kind, entry.name)
            if holder is not None and (holder.via is not self or holder.inner != entry.inner):
                loser = "is replaced" if self.rules.on_collision == "replace" else "keeps the name"
                logger.error("Collision in %s: %s, which %s", self, self._collision(holder), loser)
            self._put(entry)

    def announced(self, change: Change) -> None:
        params = change.params
        if isinstance(uri := params.get("uri"), str):
            params = {**params, "uri": self.rules.outward(RESOURCES, uri)}
            holder = self.parent.get(RESOURCES, params["uri"])
            if holder is not None and holder.via is not self:
                return
        self.parent.announce(Change(change.method, params, self._around(change.guard)))

    def extended(self, method: Method) -> None:
        self.parent.extend(method)

    # The parent's router asks us about requests.

    async def resolve(self, kind: Kind, name: str, request: Request) -> Entry | None:
        inner = self.rules.inward(kind, name)
        if inner is None:
            return None
        found: Entry | None
        if not permits(self._guard, request.identity) and any(_computing(self.view)):
            # No provider runs, and no backend starts, for a caller who is kept out.
            known = self.view.resource_at(inner) if kind is RESOURCES else None
            found = known or Entry(kind, inner, {}, guessed=True)
        else:
            async with self.child.lifespan:
                found = await self.view.resolve(kind, inner, self.view.entered(request))
        if found and found.guessed and self.rules.prefix and inner == name:
            return None  # No prefix says that it is meant for this child.
        entry = found and self._lift(found, inner)
        holder = entry and self.parent.get(entry.kind, entry.name)
        return entry if holder is None or holder.via is self else None

    async def forward(self, method: Method, route: Route, entry: Entry, request: Request) -> Result:
        params = request.params
        if route is not BY_METHOD:
            params = route.with_name(params, entry.inner)
        lifespan = self.child.lifespan
        lifespan.retain()  # An unmount must not tear the child down under a running call.
        try:
            if not lifespan.running:
                await lifespan.started()
            inside = request.replace(params=params, catalogue=self.view, came_from=(self, request))
            result = await self.child(inside)
        except McpError as error:
            if error.code == RESOURCE_NOT_FOUND and error.data == {"uri": entry.inner}:
                raise ResourceNotFound(method.target(request.params)[1]) from None
            raise
        finally:
            lifespan.release()
        return names.rename(result, method.renames, self.rules.outward) if result else result

    async def listing(self, method: Method, request: Request) -> Result:
        kind = method.lists
        if kind is None or method.name not in self.view.methods:
            return {"cacheScope": "public"}
        if not permits(self._guard, request.identity):
            return {}
        async with self.child.lifespan:
            result = await self.child(
                request.replace(catalogue=self.view, came_from=(self, request))
            )
        result = names.rename(result, method.renames, self.rules.outward)
        if (key := kind.key) is not None:
            shown = [item for item in result.get(kind.field, ()) if self.rules.shows(item[key])]
            items = [{**item, key: self.rules.outward(kind, item[key])} for item in shown]
            result = {**result, kind.field: items}
        return {**result, "cacheScope": "private"} if self._guard else result

    async def capabilities(self, request: Request) -> Json:
        is_kept_out = not permits(self._guard, request.identity)
        if is_kept_out and any(source.remote for source in _computing(self.view)):
            # It may have any of these, for a session that comes back with a better token.
            return capabilities_for(TOOLS) | capabilities_for(PROMPTS) | capabilities_for(RESOURCES)
        return await self.view.capabilities(self.view.entered(request))


def _computing(router: Router) -> Iterator[Source]:
    """Yield the providers and backends of a server, and of every server below it."""
    for source in router.sources:
        yield from _computing(source.view) if isinstance(source, Mount) else [source]


class _Announcements(Watcher):
    """What an import still hears from the live child: not new entries, but news of old ones."""

    def __init__(self, mount: Mount) -> None:
        self._mount = mount

    def announced(self, change: Change) -> None:
        self._mount.view.revision += 1  # The child's own middleware sees the copy.
        self._mount.announced(change)


def snapshot(router: Router) -> Router:
    """Copy a catalogue as it is now, through every mount below it.

    A backend's entries belong to another process, so a catalogue that has any stays live.
    """
    if any(source.remote for source in router.sources):
        return router
    frozen = Router(router.owner, router.policy, router.cache_ttl)
    frozen.methods = dict(router.methods)
    frozen.responders = dict(router.responders)
    frozen.declared = copy.deepcopy(router.declared)
    copies: dict[Source | None, Source | None] = {None: None}
    for source in router.sources:
        twin = source
        if isinstance(source, Mount):
            twin = Mount(frozen, source.child, snapshot(source.view), source.rules)
        frozen.add_source(twin)
        copies[source] = twin
    for entry in router.entries():
        frozen.put(attrs.evolve(entry, via=copies[entry.via]))
    return frozen
