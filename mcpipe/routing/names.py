"""How a prefix is put on names and URIs, and taken off again. Each rule is reversible."""

import re
from collections.abc import Callable
from typing import Any

from mcpipe.pipeline.failures import logger
from mcpipe.routing.methods import Fields, Kind

PREFIX = re.compile(r"[A-Za-z0-9_-]{1,64}")

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:(//)?")


def warn_if_risky(tool: str) -> None:
    if not PREFIX.fullmatch(tool):
        logger.warning(
            "Some hosts refuse the tool name %r: they take 1 to 64 letters, digits, '_' or '-'. "
            "Give it another with name=, or with rename= where it is mounted.",
            tool,
        )


def has_scheme(uri: str) -> bool:
    return _SCHEME.match(uri) is not None


def _split(uri: str) -> tuple[str, str, str] | None:
    """Return a URI's head, the separator that follows a prefix, and the rest."""
    scheme = _SCHEME.match(uri)
    if scheme is None or scheme[0].lower() in ("http://", "https://"):
        return None
    return scheme[0], "/" if scheme[1] else ":", uri[scheme.end() :]


def add_prefix(kind: Kind, prefix: str, name: str) -> str:
    if kind.naming == "name":
        return f"{prefix}_{name}"
    if kind.naming == "uri" and (parts := _split(name)):
        return f"{parts[0]}{prefix}{parts[1]}{parts[2]}"
    return name


def strip_prefix(kind: Kind, prefix: str, name: str) -> str | None:
    if kind.naming == "name":
        return name[len(prefix) + 1 :] if name.startswith(prefix + "_") else None
    if kind.naming == "uri" and (parts := _split(name)):
        head, separator, rest = parts
        return head + rest[len(prefix) + 1 :] if rest.startswith(prefix + separator) else None
    return name


def possible_prefixes(kind: Kind, name: str) -> list[str] | None:
    """Return the prefixes that `name` may carry, or None if names like it never carry one."""
    if kind.naming == "name":
        return [name[:end] for end, char in enumerate(name[:65]) if char == "_"][::-1]
    if kind.naming == "uri" and (parts := _split(name)):
        return [parts[2].partition(parts[1])[0]]
    return None


def rename(value: Any, where: Fields, outward: Callable[[Kind, str], str]) -> Any:
    """Rename the fields that `where` names. Copies what it changes, and nothing else."""
    changed = value
    if type(value) is dict:
        for key, below in where.items():
            if (old := value.get(key)) is None:
                continue
            if type(below) is dict:
                new = rename(old, below, outward)
            else:
                new = outward(below, old) if type(old) is str else old
            if new is not old:
                changed = {**changed, key: new}
    elif type(value) is list and (below := where.get("*")):
        for index, old in enumerate(value):
            if type(below) is dict:
                new = rename(old, below, outward)
            else:
                new = outward(below, old) if type(old) is str else old
            if new is not old:
                changed = list(value) if changed is value else changed
                changed[index] = new
    return changed
