"""The YAML at the top of a SKILL.md, as JSON.

A host rejects a skill whose frontmatter it reads differently from the server, so what parsers
disagree about is refused.
"""

import re

from mcpipe.protocol import yaml_values
from mcpipe.protocol.jsonrpc import Json

MAX_CHARACTERS = 65_536
MAX_DEPTH = 32

_BLOCK = re.compile(r"(---[ \t]*\r?\n.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_AMBIGUOUS = re.compile(r"[\x85\u2028\u2029\ufeff]|\r(?!\n)")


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
        fields = yaml_values.read(text, MAX_DEPTH, strict=True)
    except yaml_values.BadSyntax as error:
        raise ValueError(
            f"the frontmatter is not valid YAML ({error}); "
            "a value that holds ': ' or a tab needs quotes"
        ) from None
    if not isinstance(fields, dict):
        raise ValueError("the frontmatter must be lines of 'key: value'")
    return fields
