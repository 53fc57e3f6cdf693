"""Repairs what hosts commonly get wrong in arguments, where no information is lost by it."""

from typing import Any

import attrs

from mcpipe.protocol import codec
from mcpipe.protocol.errors import McpError
from mcpipe.protocol.jsonrpc import Json
from mcpipe.registry.schema import json_type

_EXACT_FLOATS = 2**53
_MAX_DEPTH = 128
_MAX_BRANCHES = 256


@attrs.frozen
class Repair:
    """Walks a value beside its schema, once. What it cannot repair is left for validation."""

    root: Json
    #: Read null for an optional property that cannot be null as "left out".
    drop_nulls: bool = False
    #: Drop the properties that a closed object does not know.
    drop_unknown: bool = False

    def __call__(self, value: Any, schema: Any, depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            return value
        branches = self._branches(schema)
        allowed = _types(branches)
        if type(value) is str and allowed is not None and "string" not in allowed:
            value = _parsed(value, allowed)
        if type(value) is float and allowed and "integer" in allowed and "number" not in allowed:
            return int(value) if value.is_integer() and abs(value) < _EXACT_FLOATS else value
        if type(value) not in (dict, list):
            return value
        fitting = [branch for branch in branches if _may_fit(branch, value)]
        if len(fitting) > 1:
            fitting = [branch for branch in fitting if _is_meant(branch, value)]
        if len(fitting) != 1:
            return value
        if type(value) is list:
            return self._array(value, fitting[0], depth + 1)
        return self._object(value, fitting[0], depth + 1)

    def _array(self, value: list[Any], schema: Json, depth: int) -> list[Any]:
        first, rest = schema.get("prefixItems", ()), schema.get("items")
        return [
            self(item, first[index] if index < len(first) else rest, depth)
            for index, item in enumerate(value)
        ]

    def _object(self, value: Json, schema: Json, depth: int) -> Json:
        properties = schema.get("properties", {})
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        repaired = {}
        for key, item in value.items():
            below = properties.get(key, others)
            if below is False and self.drop_unknown:
                continue
            if item is None and self.drop_nulls and key in properties:
                allowed = _types(self._branches(below))
                if allowed and "null" not in allowed and key not in schema.get("required", ()):
                    continue
            repaired[key] = self(item, below, depth)
        return repaired

    def _branches(self, schema: Any) -> list[Json]:
        """Flatten references and alternatives into the plain schemas that a value may match."""
        found: list[Json] = []
        todo = [schema]
        for _ in range(_MAX_BRANCHES):
            if not todo:
                return found
            node = todo.pop()
            if not isinstance(node, dict):
                found.append({})
            elif isinstance(reference := node.get("$ref"), str):
                todo.append(self._follow(reference))
            elif "properties" in node or "type" in node:
                found.append(node)
            elif len(node.get("allOf", ())) == 1:
                todo += node["allOf"]
            elif alternatives := node.get("anyOf") or node.get("oneOf"):
                todo += alternatives
            else:
                found.append(node)
        return [{}]

    def _follow(self, reference: str) -> Any:
        node: Any = self.root if reference.startswith("#") else None
        for key in reference.split("/")[1:]:
            node = node.get(key) if isinstance(node, dict) else None
        return node if reference == "#" or "/" in reference else None


def _types(branches: list[Json]) -> set[str] | None:
    """The JSON types that the branches allow, or None for any."""
    allowed: set[str] = set()
    for branch in branches:
        if kind := branch.get("type"):
            allowed.update([kind] if isinstance(kind, str) else kind)
        elif "enum" in branch or "const" in branch:
            allowed.update(map(json_type, branch.get("enum", [branch.get("const")])))
        else:
            return None
    return allowed


def _parsed(text: str, allowed: set[str]) -> Any:
    data = text.encode(errors="replace")
    try:
        value = codec.decode(data)
    except McpError:
        return text
    kind = json_type(value)
    fits = kind in allowed or (kind in ("integer", "number") and allowed & {"integer", "number"})
    return (
        value if fits and kind != "null" and not codec.too_deep(data, value, _MAX_DEPTH) else text
    )


def _may_fit(branch: Json, value: Any) -> bool:
    allowed = _types([branch])
    return allowed is None or json_type(value) in allowed


def _is_meant(branch: Json, value: Any) -> bool:
    """Tell alternatives apart by an object's keys and tags."""
    if type(value) is list:
        return True
    properties = branch.get("properties", {})
    for key, item in value.items():
        below = properties.get(key, branch.get("additionalProperties"))
        if below is False:
            return False
        tagged = isinstance(below, dict) and type(item) is str
        if tagged and item not in below.get("enum", [below.get("const", item)]):
            return False
    return all(key in value for key in branch.get("required", ()))
