"""Finds where a document, read to the letter, allows no value. It shares no code with the importer.

No text matches the pattern `/^a+$/`, because a slash would have to come before the text begins. So
no client can send that field in a request that fits. A value is called impossible only with a
proof of this kind: whatever is in doubt counts as possible.
"""

import contextlib
import itertools
import json
import re
from re import _parser  # The parser of regular expressions has no public name.

_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number"}
_KINDS |= {list: "array", dict: "object"}
_MAX_DEPTH, _MAX_CASES = 12, 256


class Impossible:
    """Reasons about the schemas of one document. Null, which says nothing, counts as no value.

    A *case* is a list of schemas that all hold for one value, with one choice made at each `anyOf`.
    """

    def __init__(self, document):
        self._document = document

    def is_impossible(self, value, schema):
        """Return whether the schema asks for values of this kind, and yet none can fit it."""
        if value is None:
            return False
        kind = _KINDS[type(value)]
        asking = [case for case in self._cases(schema) if kind in (self._kinds(case) or {kind})]
        return bool(asking) and not any(self._allows(case, {kind}, 0) for case in asking)

    def removed_from(self, value, schema):
        """Return the value less the fields and items that are impossible in every case."""
        if not isinstance(value, dict | list):
            return value
        cases = [
            each for each in self._cases(schema) if self._allows(each, {_KINDS[type(value)]}, 0)
        ]
        if isinstance(value, list):
            items = {"anyOf": [_items(case) for case in cases]}
            kept = [each for each in value if not self.is_impossible(each, items)]
            return [self.removed_from(each, items) for each in kept]
        kept, described = {}, self._document.properties(schema)
        required = {name for part in self._document.parts(schema) for name in _required(part)}
        for name, each in value.items():
            own = {"anyOf": [_field(case, name) for case in cases]}
            # A field that the document never names is the tool's invention, and stays to be found.
            if not ((name in described or name in required) and self.is_impossible(each, own)):
                kept[name] = self.removed_from(each, own)
        return kept

    def _cases(self, schema, depth=0):
        if schema is False:
            return [[{"enum": []}]]
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return [[]]
        parts = list(schema.get("allOf", ()))
        parts += [self._document.follow(schema, once=True)] if "$file" in schema else []
        choices = [self._cases(part, depth + 1) for part in parts]
        for listed in filter(None, (schema.get("anyOf"), schema.get("oneOf"))):
            choices.append([case for each in listed for case in self._cases(each, depth + 1)])
        chosen = list(itertools.islice(itertools.product(*choices), _MAX_CASES + 1))
        if len(chosen) > _MAX_CASES:
            return [[]]
        return [[schema, *itertools.chain(*each)] for each in chosen]

    def _kinds(self, case):
        kinds = set(_KINDS.values())
        for stated in filter(None, map(self._document.types, case)):
            kinds &= {*stated, "integer"} if "number" in stated else set(stated)
        return kinds

    def _allows(self, case, kinds, depth):
        """Return whether a value of one of these kinds may fit the case."""
        kinds = kinds & self._kinds(case)
        for part in case:
            if isinstance(part.get("enum"), list):
                members = (each for member in part["enum"] for each in _spellings(member))
                return any(not self._document.misfit(each, {"allOf": case}) for each in members)
        if any(_matches_nothing(part.get("pattern")) for part in case):
            kinds -= {"string"}
        if kinds == {"array"} and any(part.get("minItems") for part in case):
            return self._has_values(_items(case), depth)
        if kinds == {"object"}:
            fields = [_field(case, name) for part in case for name in _required(part)]
            return all(self._is_read_only(each) or self._has_values(each, depth) for each in fields)
        return bool(kinds)

    def _has_values(self, schema, depth):
        if depth > _MAX_DEPTH or not self._document.misfit(None, schema):
            return True  # Null is enough for a field that must be there.
        return any(self._allows(case, self._kinds(case), depth + 1) for case in self._cases(schema))

    def _is_read_only(self, schema):
        return any(part.get("readOnly") for part in self._document.parts(schema))


def _required(schema):
    return schema["required"] if isinstance(schema.get("required"), list) else []


def _field(case, name):
    """Return the schema that a case has for one field of an object."""
    found = []
    for part in case:
        if name in part.get("properties", {}):
            found.append(part["properties"][name])
        elif "patternProperties" not in part:
            found.append(part.get("additionalProperties", True))
    return {"allOf": found}


def _items(case):
    uniform = [part.get("items") for part in case if "prefixItems" not in part]
    return {"allOf": [each for each in uniform if isinstance(each, dict | bool)]}


def _spellings(member):
    """The checker reads the members of an enum as the stated type, so 1 may be "1"."""
    if member is None:
        return []
    with contextlib.suppress(TypeError, ValueError):
        return [member, json.loads(member)]
    return [member, json.dumps(member)]


def _matches_nothing(pattern):
    """Return whether the pattern needs a character before its `^`, or after its `$`."""
    try:
        tree = _parser.parse(pattern)
    except (re.error, TypeError):
        return False
    return not tree.state.flags & re.MULTILINE and _is_blocked(list(tree))


def _is_blocked(steps):
    for n, (operator, operand) in enumerate(steps):
        if str(operator) == "BRANCH":
            before, after = steps[:n], steps[n + 1 :]
            return all(_is_blocked([*before, *each, *after]) for each in operand[1])
        if str(operand) == "AT_BEGINNING" and any(map(_is_character, steps[:n])):
            return True
        if str(operand) == "AT_END" and any(map(_is_character, steps[n + 1 :])):
            return True
    return False


def _is_character(step):
    return str(step[0]) == "LITERAL" and chr(step[1]) != "\n"
