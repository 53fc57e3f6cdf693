"""The method table. Routing and mounting read it, and know no method by name."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from mcpipe.protocol.errors import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    McpError,
    ResourceNotFound,
    quoted,
)
from mcpipe.protocol.jsonrpc import Json


@attrs.frozen(eq=False)
class Kind:
    """A kind of thing that a server offers."""

    field: str  # Where a listing holds them.
    noun: str
    key: str | None  # The field of a definition that names it.
    naming: Literal["name", "uri", "fixed"]  # Which rule a mount renames it by.
    capability: str | None = None

    @property
    def changed(self) -> str | None:
        """The notification which says that the listing changed."""
        return self.capability and f"notifications/{self.capability}/list_changed"

    def unknown(self, name: str) -> McpError:
        if self is RESOURCES:
            return ResourceNotFound(name)
        if self is METHODS:
            return McpError(METHOD_NOT_FOUND, f"Method not found: {quoted(name)}")
        data = {"uri": name} if self.naming == "uri" else None
        return McpError(INVALID_PARAMS, f"Unknown {self.noun}: {quoted(name)}", data)


TOOLS = Kind("tools", "tool", "name", "name", "tools")
PROMPTS = Kind("prompts", "prompt", "name", "name", "prompts")
RESOURCES = Kind("resources", "resource", "uri", "uri", "resources")
TEMPLATES = Kind("resourceTemplates", "resource template", "uriTemplate", "uri", "resources")
METHODS = Kind("methods", "method", None, "fixed")

RESOURCE_UPDATED = "notifications/resources/updated"

# A tree of keys ("*" is every item of a list), whose leaves say what kind of name stands there.
Fields: TypeAlias = dict[str, Any]


def fields(kind: Kind, paths: Iterable[str], tree: Fields | None = None) -> Fields:
    """Add dotted paths such as "contents.*.uri" to a tree of fields."""
    tree = {} if tree is None else tree
    for path in paths:
        *parents, last = path.split(".")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = kind
    return tree


def uris(*paths: str) -> Fields:
    return fields(RESOURCES, paths)


@attrs.frozen
class Route:
    """The parameter that names a request's target."""

    kind: Kind
    key: str
    within: str | None = None

    def with_name(self, params: Json, name: str) -> Json:
        if self.within is None:
            return {**params, self.key: name}
        return {**params, self.within: {**params[self.within], self.key: name}}


BY_METHOD = Route(METHODS, "")


@attrs.frozen(kw_only=True)
class Method:
    """One row. A method lists a kind, or is routed by a parameter, or else has a single owner."""

    name: str
    lists: Kind | None = None
    routes: tuple[Route, ...] = ()
    renames: Fields = attrs.Factory(dict)  # The result's names and URIs, beyond a listing's keys.
    cacheable: bool = False
    asks: bool = False  # Whether the protocol lets it pause for a question.

    def target(self, params: Json) -> tuple[Route, str]:
        for route in self.routes:
            holder = params if route.within is None else params.get(route.within)
            if type(holder) is dict and type(name := holder.get(route.key)) is str:
                return route, name
        if not self.routes:
            return BY_METHOD, self.name
        wanted = " or ".join(".".join(filter(None, (r.within, r.key))) for r in self.routes)
        raise McpError(INVALID_PARAMS, f"{self.name} needs the string parameter {wanted}")


def table(*rows: Method) -> Mapping[str, Method]:
    return {row.name: row for row in rows}


_BY_URI = (Route(RESOURCES, "uri"),)

CORE = table(
    Method(
        name="tools/list",
        lists=TOOLS,
        renames=uris("tools.*._meta.ui.resourceUri"),
        cacheable=True,
    ),
    Method(name="prompts/list", lists=PROMPTS, cacheable=True),
    Method(name="resources/list", lists=RESOURCES, cacheable=True),
    Method(name="resources/templates/list", lists=TEMPLATES, cacheable=True),
    Method(
        name="tools/call",
        routes=(Route(TOOLS, "name"),),
        renames=uris("content.*.uri", "content.*.resource.uri"),
        asks=True,
    ),
    Method(
        name="prompts/get",
        routes=(Route(PROMPTS, "name"),),
        renames=uris("messages.*.content.uri", "messages.*.content.resource.uri"),
        asks=True,
    ),
    Method(
        name="resources/read",
        routes=_BY_URI,
        renames=uris("contents.*.uri"),
        cacheable=True,
        asks=True,
    ),
    Method(name="resources/subscribe", routes=_BY_URI),
    Method(
        name="completion/complete",
        routes=(Route(PROMPTS, "name", "ref"), Route(TEMPLATES, "uri", "ref")),
    ),
)
