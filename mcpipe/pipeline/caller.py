"""What is known of whoever sent a request."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import attrs


def scope_set(scopes: str | Iterable[str]) -> frozenset[str]:
    """Read scopes from a collection or, as OAuth writes them, from a string with spaces."""
    return frozenset(scopes.split() if isinstance(scopes, str) else scopes)


@attrs.frozen
class Identity:
    """An authenticated caller. `expires_at` is a Unix time, at which its open streams end."""

    subject: str
    scopes: frozenset[str] = attrs.field(default=(), converter=scope_set)
    issuer: str | None = attrs.field(default=None, kw_only=True)
    expires_at: float | None = attrs.field(default=None, kw_only=True, eq=False)
    claims: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, hash=False, repr=False)

    @property
    def key(self) -> str:
        """Names this caller across tokens: the owner of sessions, states and rate limits."""
        issuer = self.issuer or ""
        return f"{len(issuer)}:{issuer}:{self.subject}"

    def __str__(self) -> str:
        return self.subject


def owner_of(identity: Identity | None) -> str | None:
    return None if identity is None else identity.key


def seconds_left(identity: Identity | None) -> float:
    if identity is None or identity.expires_at is None:
        return math.inf
    return max(0, identity.expires_at - time.time())


@attrs.frozen(slots=False)
class HttpRequest:
    """The HTTP request that carried a message. Header names are in lower case."""

    method: str
    path: str
    headers: Mapping[str, str] = attrs.field(repr=False)
    client: str | None = None
    scope: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
