"""One skill in memory, checked. Its bytes cannot change, so its digests stay true."""

import re
from collections.abc import Mapping

from mcpipe.protocol import skills
from mcpipe.protocol.errors import quoted
from mcpipe.protocol.jsonrpc import Json
from mcpipe.protocol.skills import DYNAMIC, MAIN_FILE

# The extension's limits. Hosts may refuse a larger skill.
MAX_FILES = 512
MAX_BYTES = 16 * 2**20

_SEGMENT = re.compile(r"[^./\\\x00-\x1f\ud800-\udfff][^/\\\x00-\x1f\ud800-\udfff]*")


class Skill:
    """A SKILL.md and its other files, by their paths in the skill. Raises ValueError if invalid.

    `path` is what follows `skill://`: the skill's name, or folders that end in it. A `dynamic`
    skill is listed with no manifest, for contents that differ from one request to the next.
    """

    def __init__(
        self, files: Mapping[str, str | bytes], *, path: str | None = None, dynamic: bool = False
    ) -> None:
        self.files: Mapping[str, bytes] = {
            _checked(name): data.encode() if isinstance(data, str) else bytes(data)
            for name, data in files.items()
        }
        check_size(len(self.files), sum(map(len, self.files.values())))
        if MAIN_FILE not in self.files:
            raise ValueError(f"a skill needs the file {MAIN_FILE}")
        self.frontmatter = skills.read_frontmatter(self.files[MAIN_FILE])
        skills.check_fields(self.frontmatter, path and path.rpartition("/")[2])
        self.name: str = self.frontmatter["name"]
        self.path = _checked(path or self.name)
        self.uri = skills.uri_for(f"{self.path}/{MAIN_FILE}")
        self.entry: Json = {
            "uri": self.uri,
            "frontmatter": self.frontmatter,
            "resources": DYNAMIC if dynamic else self._manifest(),
        }

    def __repr__(self) -> str:
        return f"<Skill {self.uri}>"

    def _manifest(self) -> list[Json]:
        by_uri = {skills.uri_for(f"{self.path}/{name}"): data for name, data in self.files.items()}
        return [
            {"uri": uri, "digest": skills.digest_of(data), "size": len(data)}
            for uri, data in sorted(by_uri.items())
        ]


def check_size(files: int, size: int) -> None:
    if files > MAX_FILES:
        raise ValueError(f"a skill may have at most {MAX_FILES} files")
    if size > MAX_BYTES:
        raise ValueError(f"a skill may have at most {MAX_BYTES} bytes in all")


def _checked(path: str) -> str:
    if not all(_SEGMENT.fullmatch(segment) for segment in path.split("/")):
        raise ValueError(
            f"the path {quoted(path)} must be relative and UTF-8, with no backslash or control "
            "character, and no part that is empty or opens with a dot"
        )
    return path
