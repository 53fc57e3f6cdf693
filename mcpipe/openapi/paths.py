"""Fills in a path so that each argument stays one value in it."""

import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from mcpipe.openapi.operations import VARIABLE
from mcpipe.registry.validation import invalid

_SEPARATOR = re.compile(r"[/\\]")


def literal(text: str) -> str:
    return quote(text, safe="/%:@!$&'()*+,;=")


class Paths:
    """Knows every path of the document, also those that rules exclude."""

    def __init__(self, templates: Iterable[str]) -> None:
        self._all = [_segments(_route(template)) for template in templates]

    def fill(self, template: str, values: Mapping[str, str]) -> str:
        """`values` are percent-encoded. But many servers decode a path before they route it."""
        path = _filled(_route(template), values)
        decoded = _segments(unquote(path))
        empty = not all(_segments(unquote(value)) for value in values.values())
        if values and (empty or any(each.partition(";")[0] in (".", "..") for each in decoded)):
            raise invalid([f"{', '.join(values)}: a path value cannot be empty, '.' or '..'"])
        if len(decoded) > len(_segments(path)) and any(_fits(t, decoded) for t in self._all):
            raise invalid(
                [f"{', '.join(values)}: with '/' in it, this is another operation's path"]
            )
        return path


def own_query(template: str, values: Mapping[str, str]) -> str:
    """Some documents tell operations apart by a query or a fragment in the path."""
    return _filled(template.partition("#")[0].partition("?")[2], values)


def _filled(template: str, values: Mapping[str, str]) -> str:
    parts = VARIABLE.split(template)
    return "".join(values[part] if i % 2 else literal(part) for i, part in enumerate(parts))


def _route(template: str) -> str:
    return re.split("[?#]", template)[0]


def _segments(path: str) -> list[str]:
    return [segment for segment in _SEPARATOR.split(path) if segment]


def _fits(template: list[str], segments: list[str]) -> bool:
    return len(template) == len(segments) and all(
        "{" in wanted or wanted.lower() == given.lower()
        for wanted, given in zip(template, segments, strict=True)
    )
