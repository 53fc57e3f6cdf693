"""Regular expressions as real documents write them, in the dialect of JSON Schema."""

import re
from collections.abc import Callable

from mcpipe.protocol.errors import quoted

#: A JavaScript literal, such as /^a+$/i. As a pattern, it wants a slash before the text begins.
_LITERAL = re.compile(r"/(\^.*|.*[^\\]\$)/([a-z]*)", re.DOTALL)
#: An escape, a character class, or one character. A class that is never closed runs to the end.
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
#: Python and Ruby read {,2} as {0,2}. Escapes and classes are matched only to be passed over.
_NO_MINIMUM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|(\{)(?=,\d+\})", re.DOTALL)
#: A look-ahead that lists what is forbidden, such as (?!--|__).
_FORBIDDEN = re.compile(r"(?<=\(\?!)[^()\[\]]+(?=\))")


def converted(pattern: str, warn: Callable[[str], None]) -> str | None:
    """Return the pattern as it was meant, or None if it must be left out."""
    if literal := _LITERAL.fullmatch(pattern):
        if set(literal[2]) - set("gu"):
            warn(f"the pattern {quoted(pattern)} is left out of a schema, which can have no flags")
            return None
        warn(f"the pattern {quoted(pattern)} is read without its slashes")
        pattern = literal[1]
    tokens = [_ANCHORS.get(each, each) for each in _TOKEN.findall(pattern)]
    if _goes_on_after_its_end(tokens):
        warn(f"the pattern {quoted(pattern)} is left out of a schema, as no text matches it")
        return None
    anchored = _NO_MINIMUM.sub(lambda found: "{0" if found[1] else found[0], "".join(tokens))
    if (meant := _FORBIDDEN.sub(_with_literal_dots, anchored)) != anchored:
        warn(f"in the pattern {quoted(pattern)}, the forbidden '..' is read as two dots")
    return meant


def is_shorter_than(pattern: str, length: int) -> bool:
    """Return whether every match is too short, as where the `+` of ^[a-z]+$ was forgotten."""
    tokens = _TOKEN.findall(pattern)
    is_fixed = tokens[:1] == ["^"] and tokens[-1:] == ["$"] and set("*+{|(").isdisjoint(tokens)
    return is_fixed and len(tokens) - 2 < length


def _with_literal_dots(forbidden: re.Match[str]) -> str:
    """Unescaped, two dots forbid any two characters, and the other choices would be needless."""
    choices = forbidden[0].split("|")
    return "|".join(r"\.\." if each == ".." and len(choices) > 1 else each for each in choices)


def _goes_on_after_its_end(tokens: list[str]) -> bool:
    """Return whether every match would need a certain character after `$`."""
    depth, found = 0, False
    for token, following, then in zip(
        tokens, [*tokens[1:], ""], [*tokens[2:], "", ""], strict=False
    ):
        depth += (token == "(") - (token == ")")
        if depth == 0 and token == "|":
            return False
        if depth == 0 and token == "$" and then not in ("?", "*", "{"):
            found |= len(following) == 1 and following not in "()|^$?*+{\n"
    return found
