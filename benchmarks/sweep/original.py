"""A document as its authors wrote it. This shares no code with the importer."""

import functools
import json
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import jsonschema
import yaml

METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")


class _Loader(yaml.CSafeLoader):
    """Reads `no` and dates as text, as YAML 1.2 does."""

    yaml_implicit_resolvers = {
        first: [
            (tag, re.compile("(?i)^(true|false)$") if tag.endswith("bool") else pattern)
            for tag, pattern in resolvers
            if not tag.endswith(("timestamp", "value"))
        ]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


class Operation(NamedTuple):
    method: str
    path: str
    fields: dict
    parameters: list


class Original:
    """Reads a document and the files that it refers to. It fetches nothing."""

    def __init__(self, path):
        self._files = {}
        self.root = self._file(Path(path).resolve())
        self.is_swagger = "swagger" in self.root
        standard = jsonschema.Draft202012Validator.VALIDATORS
        own = {
            "$ref": lambda v, _, value, schema: v.descend(value, self.follow(schema, once=True)),
            "oneOf": standard["anyOf"],  # The alternatives of real documents overlap.
            "required": self._required,
            "type": self._type,
            "pattern": _pattern,
            "items": _items,
            "enum": _enum,
            "exclusiveMinimum": _exclusive("minimum", standard["exclusiveMinimum"]),
            "exclusiveMaximum": _exclusive("maximum", standard["exclusiveMaximum"]),
        }
        keywords = {name: _or_null(check) for name, check in (standard | own).items()}
        self._validator = jsonschema.validators.create({}, keywords)

    def _file(self, path):
        unresolved = []

        def anchored(node):
            if isinstance(node, list):
                return [anchored(each) for each in node]
            if not isinstance(node, dict):
                return node
            # With a schema as its value, such a key is the name of a property.
            ignored = [key for key in ("$id", "$schema") if isinstance(node.get(key), str)]
            node = {str(k): anchored(v) for k, v in node.items() if k not in ignored}
            if isinstance(node.get("properties"), dict) and "$file" in node["properties"]:
                unresolved.append(node)
            if isinstance(node.get("$ref"), str):
                node["$file"] = path
            return node

        if path not in self._files:
            text = path.read_text("utf-8-sig")
            is_json = path.suffix == ".json"
            self._files[path] = anchored(json.loads(text) if is_json else yaml.load(text, _Loader))
            for node in unresolved:
                node["properties"] = self.follow(node["properties"])
        return self._files[path]

    def follow(self, node, once=False):
        while isinstance(node, dict) and "$file" in node:
            name, _, pointer = map(unquote, node["$ref"].partition("#"))
            node = self._file((node["$file"].parent / name).resolve() if name else node["$file"])
            for step in pointer.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node[int(key) if isinstance(node, list) else key]
            if once:
                break
        return node

    def operations(self):
        for path, item in (self.root.get("paths") or {}).items():
            item = {} if path.startswith("x-") else self.follow(item)
            for method in filter(METHODS.__contains__, item):
                fields = self.follow(item[method])
                listed = map(self.follow, item.get("parameters", []) + fields.get("parameters", []))
                parameters = {(each["in"], each["name"]): each for each in listed}
                yield Operation(method.upper(), path, fields, list(parameters.values()))

    def parts(self, schema, keywords=("allOf", "anyOf", "oneOf"), depth=0):
        """Yield a schema, and those that describe the same value."""
        if isinstance(schema, dict) and depth < 8:
            yield schema
            others = [each for keyword in keywords for each in schema.get(keyword, ())]
            for each in others + ([self.follow(schema, once=True)] if "$file" in schema else []):
                yield from self.parts(each, keywords, depth + 1)

    def properties(self, schema):
        """Return each property that some part of a schema has, with any of its schemas."""
        found = {}
        for part in self.parts(schema):
            for name, each in part.get("properties", {}).items():
                found.setdefault(name, {"anyOf": []})["anyOf"].append(each)
        return found

    def misfit(self, value, schema):
        """Return the first way in which a value breaks a schema, or None."""
        for error in self._validator(schema).iter_errors(value):
            error = jsonschema.exceptions.best_match([error])
            return f"{error.json_path}: {error.validator}: {error.message[-150:]}"
        return None

    def types(self, schema):
        """Return the types that a schema states. Before 3.1, those beside a `$ref` are void."""
        is_older = self.is_swagger or str(self.root.get("openapi")).startswith("3.0")
        kinds = [] if is_older and "$file" in schema else schema.get("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds if isinstance(kinds, list) else []
        return ["string" if kind == "file" else kind for kind in kinds]

    def _type(self, validator, _, value, schema):
        kinds = self.types(schema)
        if kinds and not any(validator.is_type(value, kind) for kind in kinds):
            yield jsonschema.ValidationError(f"{value!r} is not of type {kinds}")

    def _required(self, validator, names, value, schema):
        if isinstance(value, dict) and isinstance(names, list):
            for name in (name for name in names if name not in value):
                own = [p.get("properties", {}).get(name) for p in self.parts(schema, ["allOf"])]
                if not any(p.get("readOnly") for each in own for p in self.parts(each, ["allOf"])):
                    yield jsonschema.ValidationError(f"{name!r} is missing")


def _or_null(check):
    def checked(validator, argument, value, schema):
        nullable = schema.get("nullable") or schema.get("x-nullable")
        return () if value is None and nullable else check(validator, argument, value, schema)

    return checked


def _enum(validator, members, value, schema):
    """`enum: [1]` of type string can only mean "1", and `enum: ["1"]` of type integer only 1."""
    if schema.get("type") == "string":
        members = [each if type(each) is str else json.dumps(each) for each in members]
    elif schema.get("type") in ("integer", "number", "boolean") and json.dumps(value) in members:
        return ()
    return jsonschema.Draft202012Validator.VALIDATORS["enum"](validator, members, value, schema)


def _items(validator, items, value, schema):
    keyword = "prefixItems" if isinstance(items, list) else "items"
    return jsonschema.Draft202012Validator.VALIDATORS[keyword](validator, items, value, schema)


@functools.cache
def _compiled(pattern):
    try:
        return re.compile(pattern)
    except (re.error, TypeError):
        return re.compile("")  # Python cannot read every dialect.


def _pattern(validator, pattern, value, schema):
    if isinstance(value, str) and not _compiled(pattern).search(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _exclusive(bound, check):
    """Before OpenAPI 3.1, the keyword was a flag on the plain bound."""

    def checked(validator, limit, value, schema):
        if isinstance(limit, bool):
            limit = schema.get(bound) if limit else None
        return () if limit is None else check(validator, limit, value, schema)

    return checked
