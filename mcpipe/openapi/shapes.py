"""One level of an OpenAPI schema as JSON Schema 2020-12: `$ref` followed and `allOf` merged.

A shape never refuses what its schema allows. What cannot be carried over is left for the API to
check, and `oneOf` becomes `anyOf`, because real documents' alternatives overlap.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import attrs

from mcpipe.openapi import keywords as own_keywords
from mcpipe.openapi.document import MAX_HOPS, Document
from mcpipe.protocol import codec
from mcpipe.protocol.errors import quoted
from mcpipe.protocol.jsonrpc import Json

_PROSE = ("title", "description", "examples")
_CONDITIONS = (
    *("not", "if", "contains", "propertyNames", "patternProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)


@attrs.define(eq=False)
class Shape:
    """One level of a schema, converted. Those below it are still as the document has them."""

    keywords: Json = attrs.Factory(dict)
    properties: Json = attrs.Factory(dict)
    required: list[str] = attrs.Factory(list)
    #: The schemas under `items` and `additionalProperties`.
    below: Json = attrs.Factory(dict)
    prefix_items: list[Any] = attrs.Factory(list)
    alternatives: list[Any] = attrs.Factory(list)
    name: str = "schema"

    @functools.cached_property
    def types(self) -> list[str]:
        kind = self.keywords.get("type", [])
        return [kind] if isinstance(kind, str) else list(kind)

    @functools.cached_property
    def prose(self) -> Json:
        """The keywords that explain a value, and refuse none."""
        return {key: self.keywords[key] for key in _PROSE if key in self.keywords}

    @functools.cached_property
    def prose_cost(self) -> int:
        return len(codec.canonical(self.prose)) if self.prose else 0


class Shapes:
    """Converts a document's schemas to shapes."""

    def __init__(self, document: Document) -> None:
        self._document = document
        # By id. Each entry holds its schema, so that the id stays taken, and the flaws in it.
        self._known: dict[int, tuple[Any, Shape, set[str]]] = {}
        # The schemas that are being read, by id, with the flaws found so far.
        self._open: dict[int, set[str]] = {}

    def of(self, schema: Any) -> Shape:
        if known := self._known.get(id(schema)):
            for problem in known[2]:
                self.warn(problem)  # Every operation that uses the schema is named.
            return known[1]
        if id(schema) in self._open:
            return Shape()  # A schema that includes itself adds nothing by that.
        problems = self._open[id(schema)] = set()
        try:
            shape = self._read(schema)
        except ValueError as error:
            self.warn(f"{error}; any value is accepted there")
            shape = Shape(below={"additionalProperties": True})
        finally:
            del self._open[id(schema)]
        self._known[id(schema)] = schema, shape, problems
        return shape

    @contextlib.contextmanager
    def recording(self) -> Iterator[set[str]]:
        """Collect the flaws that are found meanwhile, for a caller that keeps what it has read."""
        problems: set[str] = set()
        self._open[id(problems)] = problems
        try:
            yield problems
        finally:
            del self._open[id(problems)]

    def warn(self, problem: str) -> None:
        self._document.flaws.warn(problem)
        for problems in self._open.values():
            problems.add(problem)

    def fields(self, shape: Shape, hidden: str) -> tuple[Json, list[str]]:
        """Return the properties and the required names, less those marked `hidden`."""
        shown = {k: v for k, v in shape.properties.items() if not self.of(v).keywords.get(hidden)}
        required = [k for k in shape.required if k in shown or k not in shape.properties]
        unknown = [name for name in required if name not in shown]
        if unknown and shape.below.get("additionalProperties") is False:
            self.warn(f"a schema both requires and forbids {quoted(unknown)}; they are allowed")
            shown |= dict.fromkeys(unknown, True)
        return shown, required

    def _read(self, schema: Any) -> Shape:
        if schema is None or isinstance(schema, bool):
            return Shape()
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be a mapping, not {quoted(schema, 60)}")
        if len(self._open) > MAX_HOPS:
            raise ValueError(f"$ref and allOf are chained more than {MAX_HOPS} deep")
        parts = [self.of(part) for part in self._document.optional(schema, "allOf", list[Any]())]
        if "$ref" in schema:
            target = self.of(self._document.target(schema["$ref"]))
            target.name = schema["$ref"].rpartition("/")[2]
            if len(schema) == 1:
                return target
            parts.append(target)
        own = self._own(schema)
        if "$ref" in schema and _types_clash(target, own):
            self.warn(f"the type {quoted(own.types)} beside a $ref to another type is ignored")
            own = self._own({key: value for key, value in schema.items() if key != "type"})
        # Alternatives are only glanced at. They may be subtypes, which need this shape finished.
        others = [each for each in own.alternatives if not self._is_null(each)]
        if len(others) == 1 and not (own.properties or parts):  # Most often "this or null".
            only = self.of(others[0])
            parts.append(_or_null(only) if len(own.alternatives) > 1 else only)
            own.alternatives = []
        if len({id(each.alternatives) for each in (*parts, own) if each.alternatives}) > 1:
            self.warn("of a schema's several lists of alternatives, only the last is checked")
        shape = functools.reduce(self._joined, [*parts, own])
        if any(self._behind(each) is schema for each in shape.alternatives):
            shape.alternatives = []  # A subtype has inherited its parent's list of subtypes.
        if shape.alternatives:
            self._admit_across_alternatives(shape)
        shape.keywords = own_keywords.consistent(shape.keywords, self.warn)
        nullable = schema.get("nullable", schema.get("x-nullable"))
        return _or_null(shape) if nullable is True else shape

    def _joined(self, first: Shape, second: Shape) -> Shape:
        """Authors use `allOf` to extend a schema, even where its rules allow no extension."""
        if _types_clash(first, second):
            both = f"{quoted(first.types)} and {quoted(second.types)}"
            if ["null"] in (first.types, second.types):
                self.warn(f"a schema has both the types {both}; either is accepted")
                return _or_null(_merged(_without_null(first), _without_null(second)))
            self.warn(f"a schema has both the types {both}; the last is used")
        for one, other in ((first, second), (second, first)):
            rest = one.below.get("additionalProperties", True)
            added = [name for name in other.properties if name not in one.properties]
            if refused := [name for name in added if self._refuses(rest, other.properties[name])]:
                self._warn_of_forbidden(refused)
        return _merged(first, second)

    def _refuses(self, rest: Any, schema: Any) -> bool:
        """Return whether `additionalProperties` rules out a field with this schema."""
        rest, schema = self._behind(rest), self._behind(schema)
        if isinstance(rest, dict) and isinstance(schema, dict):
            return "type" in rest and rest["type"] != schema.get("type", rest["type"])
        return rest is False

    def _admit_across_alternatives(self, shape: Shape) -> None:
        """Let a closed schema have its alternatives' fields, and a closed alternative have its."""
        is_closed, alternatives = shape.below.get("additionalProperties") is False, []
        for each in shape.alternatives:
            parts = self._parts(each) if is_closed or shape.properties else []
            names = dict.fromkeys(name for part in parts for name in _property_names(part))
            if is_closed and (added := [name for name in names if name not in shape.properties]):
                self._warn_of_forbidden(added)
                shape.below = {k: v for k, v in shape.below.items() if k != "additionalProperties"}
            shared = {name: True for name in shape.properties if name not in names}
            if shared and any(part.get("additionalProperties") is False for part in parts):
                each = {"allOf": [each], "properties": shared}
            alternatives.append(each)
        if alternatives != shape.alternatives:  # Inherited lists are told apart by their identity.
            shape.alternatives = alternatives

    def _warn_of_forbidden(self, names: list[str]) -> None:
        self.warn(f"a schema both describes and forbids {quoted(names)}; they are allowed")

    def _parts(self, schema: Any) -> list[Json]:
        """Return the schemas that describe the same value, without converting any."""
        found: dict[int, Json] = {}
        waiting = [schema]
        while waiting:
            if isinstance(part := waiting.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                waiting.append(self._behind(part))
                for keyword in ("allOf", "oneOf", "anyOf"):
                    waiting += part[keyword] if isinstance(part.get(keyword), list) else []
        return list(found.values())

    def _own(self, schema: Json) -> Shape:
        read = self._document.optional
        keywords = own_keywords.converted(schema, self.warn)
        for keyword in filter(schema.get, _CONDITIONS):
            self.warn(f"{keyword!r} in a schema is left for the API to check")
        below: Json = {k: schema[k] for k in ("items", "additionalProperties") if k in schema}
        prefix_items = read(schema, "prefixItems", list[Any]())
        if isinstance(below.get("items"), list):
            prefix_items = below.pop("items")
        if "patternProperties" in schema:
            below["additionalProperties"] = True
        listed = keywords.get("enum", ())
        if keywords.get("type") == "array" and listed and list not in map(type, listed):
            self.warn(f"the enum {quoted(listed)} of an array is read as that of its items")
            below["items"] = {"allOf": [below.get("items")], "enum": keywords.pop("enum")}
        required, properties = schema.get("required"), read(schema, "properties", dict[str, Any]())
        if isinstance(properties.get("$ref"), str):  # Tools that bundle files follow any $ref.
            properties = self._document.resolved(properties, "'properties'")
        return Shape(
            keywords,
            properties,
            list(dict.fromkeys(map(str, required))) if isinstance(required, list) else [],
            below,
            prefix_items,
            read(schema, "oneOf", list[Any]()) or read(schema, "anyOf", list[Any]()),
        )

    def _behind(self, schema: Any) -> Any:
        for _ in range(MAX_HOPS):
            if not (isinstance(schema, dict) and "$ref" in schema):
                break
            try:
                schema = self._document.target(schema["$ref"])
            except ValueError:
                break  # It is warned of when its own shape is read.
        return schema

    def _is_null(self, schema: Any) -> bool:
        found = self._behind(schema)
        return isinstance(found, dict) and found.get("type") in ("null", ["null"])


def _property_names(schema: Json) -> list[str]:
    return list(schema["properties"]) if isinstance(schema.get("properties"), dict) else []


def _common_types(first: Shape, second: Shape) -> list[str]:
    common = [kind for kind in first.types if kind in second.types]
    numbers = [{"integer", "number"}.intersection(each.types) for each in (first, second)]
    return [*common, "integer"] if all(numbers) and not numbers[0] & numbers[1] else common


def _types_clash(first: Shape, second: Shape) -> bool:
    return bool(first.types and second.types and not _common_types(first, second))


def _merged(first: Shape, second: Shape) -> Shape:
    keywords = own_keywords.merged(first.keywords, second.keywords)
    if common := _common_types(first, second):
        keywords["type"] = common[0] if len(common) == 1 else common
    properties = first.properties | second.properties
    for name in first.properties.keys() & second.properties.keys():
        if first.properties[name] is not second.properties[name]:
            properties[name] = {"allOf": [first.properties[name], second.properties[name]]}
    return Shape(
        keywords,
        properties,
        list(dict.fromkeys(first.required + second.required)),
        first.below | second.below,
        second.prefix_items or first.prefix_items,
        second.alternatives or first.alternatives,
        first.name,
    )


def _without_null(shape: Shape) -> Shape:
    """Of a schema that allows only null, keep what explains the value."""
    return Shape(dict(shape.prose)) if shape.types == ["null"] else shape


def _or_null(shape: Shape) -> Shape:
    keywords = dict(shape.keywords)
    if shape.types and "null" not in shape.types:
        keywords["type"] = [*shape.types, "null"]
    if "const" in keywords:
        keywords["enum"] = [keywords.pop("const")]
    if "enum" in keywords and None not in keywords["enum"]:
        keywords["enum"] = [*keywords["enum"], None]
    alternatives = shape.alternatives and [*shape.alternatives, {"type": "null"}]
    return attrs.evolve(shape, keywords=keywords, alternatives=alternatives)
