"""JSON text to values and back, refusing what would otherwise go wrong silently."""

import codecs
import json
import os
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from mcpipe.protocol.errors import PARSE_ERROR, Malformed


class EncodeError(ValueError):
    """A value has no JSON form."""


def _simplify(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque | range):
        return list(value)
    if isinstance(value, str):  # msgspec takes no subclass of a scalar, such as numpy's float64.
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


_encode = msgspec.json.Encoder(enc_hook=_simplify).encode
_decode = msgspec.json.Decoder().decode
_refuse_nan = json.JSONEncoder(allow_nan=False, check_circular=False).encode


def encode(value: Any) -> bytes:
    try:
        data = _encode(value)
        if b"null" in data:  # msgspec writes NaN and infinity as null.
            _refuse_nan(msgspec.to_builtins(value, enc_hook=_simplify, str_keys=True))
    except UnicodeEncodeError:
        raise EncodeError("a string holds a lone surrogate") from None
    except RecursionError:
        raise EncodeError("the value is circular or nested too deeply") from None
    except TypeError as error:
        raise EncodeError(str(error)) from None
    except ValueError:
        raise EncodeError("NaN, infinity and numbers of over 4300 digits are not JSON") from None
    return data


def canonical(value: Any) -> bytes:
    """Encode a value so that the order of its keys makes no difference."""
    return msgspec.json.encode(value, enc_hook=_simplify, order="sorted")


def plain(value: Any) -> Any:
    """Return what a peer would receive for `value`: dicts, lists and scalars only."""
    return _decode(encode(value))


def texts(values: Iterable[Any]) -> list[str]:
    """Write each value as a string: a string as it is, anything else as JSON."""
    return [v if type(v) is str else _encode(v).decode() for v in plain(list(values))]


def decode(data: bytes) -> Any:
    try:
        return _decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise Malformed(PARSE_ERROR, f"Parse error: {error}") from None
    except RecursionError:
        raise Malformed(PARSE_ERROR, "Parse error: JSON is nested past max_depth") from None


def too_deep(data: bytes, value: Any, max_depth: int) -> bool:
    """Say whether `value`, decoded from `data`, nests more than `max_depth` levels."""
    if len(data) <= 2 * max_depth or data.count(b"[") + data.count(b"{") <= max_depth:
        return False
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        level = [
            child
            for node in level
            for child in (node.values() if type(node) is dict else node)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return False
    return True
