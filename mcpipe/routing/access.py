"""Scopes: who may use an entry."""

from collections.abc import Callable, Iterable

import attrs

from mcpipe.pipeline.caller import Identity, scope_set


@attrs.frozen
class Policy:
    """One server's way of judging scopes."""

    implied: Callable[[frozenset[str]], Iterable[str]] | None = None
    hide: bool = False

    def expand(self, granted: frozenset[str]) -> frozenset[str]:
        return granted if self.implied is None else granted | scope_set(self.implied(granted))

    def guard(self, scopes: frozenset[str], inner: "Guard | None" = None) -> "Guard | None":
        return Guard(scopes, self, inner) if scopes or inner else None


@attrs.frozen
class Guard:
    """The scopes that one server asks for, around those that the servers inside it ask for."""

    scopes: frozenset[str]
    policy: Policy
    inner: "Guard | None"
    owner: str | None = None  # If set, only the identity with this key is admitted.

    @property
    def required(self) -> frozenset[str]:
        return self.scopes | self.inner.required if self.inner else self.scopes

    @property
    def hides(self) -> bool:
        return self.policy.hide or (self.inner is not None and self.inner.hides)

    def admits(self, key: str, granted: frozenset[str]) -> bool:
        granted = self.policy.expand(granted)
        if self.owner not in (None, key) or not self.scopes <= granted:
            return False
        return self.inner is None or self.inner.admits(key, granted)


def permits(guard: Guard | None, identity: Identity | None) -> bool:
    return guard is None or (identity is not None and guard.admits(identity.key, identity.scopes))
