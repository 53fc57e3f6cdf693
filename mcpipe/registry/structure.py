"""From validated JSON to the Python values that a signature asks for.

cattrs alone would read "false" as True and 3.7 as 3, so nothing comes here unvalidated.
"""

import datetime
import decimal
import functools
import pathlib
import typing
import uuid
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args, get_origin

import attrs
import cattrs
import msgspec

from mcpipe.protocol import codec
from mcpipe.registry import hints, schema
from mcpipe.registry.validation import Schema

Reader: TypeAlias = Callable[[Any], Any]

_converter = cattrs.Converter()
_FROM_TEXT = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta, uuid.UUID, bytes)


def reader(hint: Any) -> Reader | None:
    """Build the function that structures `hint`, or None where JSON already is the value."""
    bare = hints.unwrap(hint)[0]
    if bare in (Any, object, str, bool):
        return None
    if bare is int or bare is float:
        return int if bare is int else float
    hook = _converter.get_structure_hook(bare)
    return lambda value: hook(value, bare)


def problems(error: Exception, path: str) -> list[str]:
    """Word a failure to structure: a malformed date, say, or a class's own validator."""
    return [
        f"{where}: {what}"
        for line in cattrs.transform_error(error, path, _reason)
        for what, _, where in [line.rpartition(" @ ")]
    ]


def _reason(error: BaseException, expected: Any) -> str:
    if hasattr(error, "errors"):  # pydantic's
        faults = error.errors(include_input=False)
        return "; ".join(f"{'.'.join(map(str, f['loc']))} {f['msg']}".strip() for f in faults)
    if isinstance(error, ValueError | OverflowError) and error.args:
        return str(error.args[0])[:500]
    return "is not a valid value"


def _union(union: Any) -> Callable[[Any, Any], Any]:
    """Take the first member whose schema accepts the value, preferring one that changes nothing."""

    @functools.cache  # Built on first use, as a recursive type is not complete before that.
    def choices() -> list[tuple[Any, Any]]:
        return [(Schema(schema.for_hint(member)).accepts, member) for member in get_args(union)]

    def structure(value: Any, _: Any) -> Any:
        if type(value) in get_args(union) and not isinstance(value, dict | list):
            return value
        failure: Exception = ValueError("fits none of its types")
        for accepts, member in choices():
            if accepts(value):
                try:
                    return _converter.structure(value, member)
                except Exception as error:
                    failure = error
        raise failure

    return structure


def _record(record: Any) -> Callable[[Any, Any], Any]:
    """Structure fields by the hints that the schema has: cattrs misses `list["Node"]`."""
    cls = get_origin(record) or record
    aliases = {field.name: field.alias for field in attrs.fields(cls)} if attrs.has(cls) else {}

    @functools.cache  # Built on first use, like a union's choices.
    def readers() -> dict[str, Reader | None]:
        return {m.name: reader(m.hint) for m in hints.members(record) if m.settable}

    def structure(value: Any, _: Any) -> Any:
        fields = {}
        for name, item in value.items():
            read = readers()[name]
            try:
                fields[aliases.get(name, name)] = read(item) if read else item
            except Exception as error:
                error.add_note(cattrs.AttributeValidationNote(f"In {name}", name, None))
                raise cattrs.ClassValidationError("Invalid field", [error], cls) from None
        return cls(**fields)

    return structure


def _literal(hint: Any) -> Callable[[Any, Any], Any]:
    """Return the literal's own value: 2 for 2.0, an Enum's member for its value."""
    choices = get_args(hint)
    by_json = {
        (type(sent) is bool, sent): choice
        for sent, choice in zip(codec.plain(choices), choices, strict=True)
    }
    return lambda value, _: by_json[type(value) is bool, value]


def _is_literal(hint: Any) -> bool:
    origin: Any = get_origin(hint)
    return origin is Literal


def _is_one_of(*classes: type) -> Callable[[Any], bool]:
    return lambda hint: isinstance(hint, type) and issubclass(hint, classes)


_converter.register_structure_hook_factory(hints.is_record, _record)
_converter.register_structure_hook_factory(_is_literal, _literal)
_converter.register_structure_hook_factory(hints.is_union, _union)
_converter.register_structure_hook_func(hints.is_pydantic, lambda v, cls: cls.model_validate(v))
_converter.register_structure_hook_func(_is_one_of(pathlib.PurePath), lambda v, cls: cls(v))
_converter.register_structure_hook_func(
    hints.is_alias, lambda value, alias: _converter.structure(value, alias.__value__)
)
_converter.register_structure_hook_func(
    lambda hint: hint in (object, type(None)) or isinstance(hint, typing.TypeVar), lambda v, _: v
)
_converter.register_structure_hook(decimal.Decimal, lambda v, _: decimal.Decimal(str(v)))
for _cls in _FROM_TEXT:
    _converter.register_structure_hook(_cls, msgspec.convert)
