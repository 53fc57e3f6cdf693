"""Who may use an entry: its scopes, and the hold that a gate has on what it judged."""

from collections.abc import Callable, Iterable

import attrs

from mcpipe.pipeline.caller import Identity, scope_set
from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.request import Request
from mcpipe.protocol.errors import FAILED, Refusal
from mcpipe.protocol.jsonrpc import Json

#: Under this key of `Request.state`: the definitions that gates saw, by catalogue and tool name.
JUDGED = "mcpipe.judged"
#: Under this key: the error that stands in for the handler, as an answer came too late.
OVERDUE = "mcpipe.overdue"

_MAX_IMPLICATIONS = 5  # A rule such as "x implies x:read" never runs out.


@attrs.frozen
class Policy:
    """One server's way of judging scopes."""

    implied: Callable[[frozenset[str]], Iterable[str] | None] | None = None
    hide: bool = False

    def expand(self, granted: frozenset[str]) -> frozenset[str]:
        """Add what the scopes imply, and what that implies, so that a second pass adds nothing."""
        if self.implied is not None:
            try:
                for _ in range(_MAX_IMPLICATIONS):
                    if (more := scope_set(self.implied(granted) or ())) <= granted:
                        break
                    granted |= more
            except Exception:
                logger.exception("implied_scopes failed, and so implies nothing further")
        return granted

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


def check_as_judged(tool: Json, request: Request) -> None:
    """Refuse a tool that is not what a gate, here or on a server above, took it for."""
    seen = request.state[JUDGED].get((request.catalogue, request.name), tool)
    if any(seen.get(key) != tool.get(key) for key in ("inputSchema", "annotations")):
        raise Refusal(FAILED, "The tool changed after the call was checked: call it again")
    if request.came_from is not None:
        check_as_judged(tool, request.came_from[1])
