"""The YAML at the top of a SKILL.md, as JSON.

A host rejects a skill whose frontmatter it reads differently from the server. So the library only
parses the syntax, values are typed by YAML 1.2's core schema, and what parsers disagree about is
refused.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError

from mcpipe.protocol.errors import quoted
from mcpipe.protocol.jsonrpc import Json

MAX_CHARACTERS = 65_536
MAX_DEPTH = 32

_BLOCK = re.compile(r"(---[ \t]*\r?\n.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_AMBIGUOUS = re.compile(r"[\x85\u2028\u2029\ufeff]|\r(?!\n)")
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_DECIMAL = re.compile(r"[-+]?[0-9]+")
_OTHER_BASE = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


def parse(data: bytes) -> Json:
    """Return a SKILL.md's frontmatter, or raise a ValueError that says what is wrong with it."""
    try:
        block = _BLOCK.match(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("the file is not saved as UTF-8") from None
    if block is None:
        raise ValueError(
            "the file must open with frontmatter between two '---' lines, which end in LF or CRLF"
        )
    text = block[1]
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the frontmatter is longer than {MAX_CHARACTERS} characters")
    if found := _AMBIGUOUS.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(f"line {line}: YAML parsers disagree about the character {found[0]!r}")
    try:
        stream = YAML(typ="safe", pure=True).parse(text)
        documents = [_value(event, stream, 0) for event in _nodes(stream)]
    except (YAMLError, OverflowError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise ValueError(
            f"{f'line {mark.line + 1}: ' if mark else ''}the frontmatter is not valid YAML "
            f"({' '.join(str(problem).split())}); a value that holds ': ' or a tab needs quotes"
        ) from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise ValueError("the frontmatter must be lines of 'key: value'")
    return documents[0]


def _nodes(stream: Iterator[Any]) -> Iterator[Any]:
    """Yield the first event of each node, up to the end of the collection that is being read."""
    for event in stream:
        if isinstance(event, events.CollectionEndEvent):
            return
        if isinstance(event, events.AliasEvent) or getattr(event, "tag", None):
            raise _at(event, "no alias or tag is allowed; quote a value that opens with * or !")
        if isinstance(event, events.NodeEvent):
            yield event


def _value(event: Any, stream: Iterator[Any], depth: int) -> Any:
    if isinstance(event, events.ScalarEvent):
        return _text(event) if event.style else _plain(event)
    if depth >= MAX_DEPTH:
        raise _at(event, f"the frontmatter is nested more than {MAX_DEPTH} levels deep")
    nodes = _nodes(stream)
    if isinstance(event, events.SequenceStartEvent):
        return [_value(node, stream, depth + 1) for node in nodes]
    mapping: Json = {}
    for key in nodes:
        if not isinstance(key, events.ScalarEvent):
            raise _at(key, "a key must be text")
        if key.value in mapping:
            raise _at(key, f"the key {quoted(key.value)} appears twice")
        mapping[_text(key)] = _value(next(nodes), stream, depth + 1)
    return mapping


def _text(event: Any) -> str:
    if re.search("[\ud800-\udfff]", event.value):
        raise _at(event, "an escaped surrogate is not a character; write \\U and eight digits")
    # The library marks the places where a folded scalar was folded with a bell.
    return str(event.value.replace("\a", "") if event.style == ">" else event.value)


def _plain(event: Any) -> Any:
    text = event.value
    if text in _WORDS:
        return _WORDS[text]
    if _DECIMAL.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    if _FLOAT.fullmatch(text) or _NOT_FINITE.fullmatch(text):
        raise _at(event, f"JSON has no number {quoted(text)}; put it in quotes")
    return text


def _at(event: Any, problem: str) -> ValueError:
    return ValueError(f"line {event.start_mark.line + 1}: {problem}")
