"""Elicitation forms: from a type to the flat schema that a client can show, and back."""

from typing import Any

from mcpipe.protocol import codec
from mcpipe.protocol.errors import InvalidArguments, ToolError
from mcpipe.protocol.jsonrpc import Json
from mcpipe.protocol.types import Answer
from mcpipe.registry import hints, schema, structure
from mcpipe.registry.validation import InputSchema

_FORMATS = ("date", "date-time", "email", "uri")
_KEYWORDS = (
    *("type", "title", "description", "default", "enum", "items", "format"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
)


class Form:
    """`shape` is a class, a scalar or choice type, a raw JSON Schema, or None for no fields."""

    def __init__(self, shape: Any) -> None:
        self._raw = isinstance(shape, dict)
        bare = None if self._raw else hints.unwrap(shape)[0]
        self._whole = self._raw or hints.is_record(bare) or hints.is_pydantic(bare)
        self._read = None if self._raw or shape is None else structure.reader(shape)
        if self._raw:
            exact = shape
        elif self._whole:
            exact = schema.for_hint(shape)
        else:
            exact = schema.for_members(
                [] if shape is None else [hints.Member("value", shape, True)]
            )
        self._exact = InputSchema(exact, derived=not self._raw)
        self.schema = exact if self._raw else _shown(exact)

    def answer(self, result: Json) -> Answer[Any]:
        action = action_of(result)
        if action != "accept":
            return Answer(action)
        content = result.get("content") or {}
        if not isinstance(content, dict):
            raise ToolError("The client's answer is malformed: its content is not an object")
        if self._raw:
            fields = self.schema.get("properties", {}).items()
            content = {k: field["default"] for k, field in fields if "default" in field} | content
        else:
            fields = self._exact.schema.get("properties", {})
            content = {name: _chosen(fields.get(name, {}), v) for name, v in content.items()}
        try:
            checked = self._exact.repaired(content, ignore_unknown=True)
        except InvalidArguments as error:
            raise _misfit(error.message.partition("\n")[2]) from None
        value = checked if self._whole else checked.get("value")
        try:
            return Answer(action, self._read(value) if self._read else value)
        except Exception as error:
            raise _misfit("\n".join(structure.problems(error, "answer"))) from error


def action_of(result: Json) -> Any:
    if result.get("action") not in ("accept", "decline", "cancel"):
        raise ToolError("The client's answer is malformed: it is not accept, decline or cancel")
    return result["action"]


def _chosen(field: Json, given: Any) -> Any:
    """Return the choice that a form showed as the string `given`."""
    if isinstance(given, list):
        return [_chosen(field.get("items", {}), item) for item in given]
    choices = field.get("enum", ())
    shown = codec.texts(choices)
    return choices[shown.index(given)] if given in shown else given


def _misfit(problems: str) -> ToolError:
    return ToolError(f"The answer does not fit the form:\n{problems}")


def _shown(exact: Json) -> Json:
    """Reduce a schema to what forms have. The answer is still checked against all of it."""
    fields = {name: _field(name, field) for name, field in exact.get("properties", {}).items()}
    required = {"required": exact["required"]} if "required" in exact else {}
    return {"type": "object", "properties": fields, **required}


def _field(name: str, field: Json) -> Json:
    if branches := [b for b in field.get("anyOf", ()) if b.get("type") != "null"]:
        field = branches[0] | field
    field = {key: field[key] for key in _KEYWORDS if field.get(key) is not None}
    if field.get("format") not in _FORMATS:
        field.pop("format", None)
    if "enum" in field:  # A form's choices are strings; others are converted back.
        field |= {"type": "string", "enum": codec.texts(field["enum"])}
        return field | (
            {"default": codec.texts([field["default"]])[0]} if "default" in field else {}
        )
    if "enum" in field.get("items", {}):
        field["items"] = {"type": "string", "enum": codec.texts(field["items"]["enum"])}
        return field | ({"default": codec.texts(field["default"])} if "default" in field else {})
    if field.get("type") not in ("string", "number", "integer", "boolean"):
        raise TypeError(
            f"A form cannot hold {name!r}: its fields are strings, numbers, booleans, "
            "choices, or lists of choices"
        )
    return field
