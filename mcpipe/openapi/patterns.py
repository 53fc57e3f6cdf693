"""Regular expressions as real documents write them, in the dialect of JSON Schema."""

import re
from collections.abc import Callable

from mcpipe.protocol.errors import quoted

#: A JavaScript literal, such as /^a+$/i. As a pattern, it wants a slash before the text begins.
_LITERAL = re.compile(r"/(\^.*|.*[^\\]\$)/([a-z]*)", re.DOTALL)
#: An escape, a count, a character class, or one character. An unclosed class runs to the end.
_TOKEN = re.compile(
    r"\\[pPxu]\{[\w=]+\}|\\x\w{2}|\\u\w{4}|\\.|\{(?:\d++,?\d*+|,\d+)\}|\[(?:\\.|[^\]\\])*\]?|.",
    re.DOTALL,
)
_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}
#: A token that stands for one character, which is no line break.
_CHARACTER = re.compile(r"[^()|^$?*+.\n]|\\[^\w\n]")
#: With the flag m, `^` and `$` are the ends of a line. With x, a space stands for nothing.
_FLAGS = re.compile(r"(?<!\\)\(\?[a-z]{0,8}[mx]")
#: In JSON Schema's dialect, [[:digit:]] is one of the characters "[:digt", followed by "]".
_POSIX_CLASS = re.compile(
    r"\[:(?:alnum|alpha|ascii|blank|cntrl|x?digit|graph|lower|print|punct|space|upper|word):\]"
)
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
    if posix := _POSIX_CLASS.search(pattern):
        warn(f"the pattern {quoted(pattern)} is left out of a schema, which cannot have {posix[0]}")
        return None
    tokens = [_ANCHORS.get(each, each) for each in _TOKEN.findall(pattern)]
    if _needs_text_beyond_an_anchor(tokens) and not _FLAGS.search(pattern):
        warn(f"the pattern {quoted(pattern)} is left out of a schema, as no text matches it")
        return None
    # Python and Ruby read {,2} as {0,2}.
    anchored = "".join(f"{{0{each[1:]}" if each.startswith("{,") else each for each in tokens)
    if (meant := _FORBIDDEN.sub(_with_literal_dots, anchored)) != anchored:
        warn(f"in the pattern {quoted(pattern)}, the forbidden '..' is read as two dots")
    return meant


def is_shorter_than(pattern: str, length: int) -> bool:
    """Return whether every match is too short, as where the `+` of ^[a-z]+$ was forgotten."""
    tokens = _TOKEN.findall(pattern)
    is_fixed = not any(each[0] in "*+{|(" for each in tokens)
    return is_fixed and tokens[:1] == ["^"] and tokens[-1:] == ["$"] and len(tokens) - 2 < length


def _with_literal_dots(forbidden: re.Match[str]) -> str:
    """Unescaped, two dots forbid any two characters, and the other choices would be needless."""
    choices = forbidden[0].split("|")
    return "|".join(r"\.\." if each == ".." and len(choices) > 1 else each for each in choices)


def _needs_text_beyond_an_anchor(tokens: list[str]) -> bool:
    """Return whether every match would need a character before `^`, or after `$`."""
    if "]" in tokens:
        return False  # It may end a nested class, as in [a[b]^], whose `^` is no anchor.
    depth, certain = 0, []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        depth += (token == "(") - (token == ")")
        if depth == 0 and token == "|":
            return False
        if depth == 0 and not following.startswith(("?", "*", "{")):
            certain.append("x" if _CHARACTER.fullmatch(token) else token * (token in ("^", "$")))
    outline = "".join(certain)
    return "x" in outline.rpartition("^")[0] or "x" in outline.partition("$")[2]
