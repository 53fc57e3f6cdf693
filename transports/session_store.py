"""The hooks that issue, check and end the ids of legacy HTTP sessions."""

import secrets
from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class SessionRecord:
    """What a session's client negotiated. `owner` is the `Identity.key` that opened it."""

    version: str
    capabilities: Mapping[str, Any] = attrs.Factory(dict)
    client_info: Mapping[str, Any] | None = None
    owner: str | None = None


class SessionStore:
    """Keeps sessions in this process's memory. Subclass it, and override any of the hooks."""

    async def generate(self, record: SessionRecord) -> str:
        """Return the id of a new session: unguessable, and of visible ASCII characters."""
        return secrets.token_urlsafe(24)

    async def validate(self, session_id: str, held: SessionRecord | None) -> SessionRecord | None:
        """Return the session's record, or None for a 404. `held` is what this process remembers."""
        return held

    async def terminate(self, session_id: str) -> bool:
        """End a session at its client's request. Return False to refuse that, with a 405."""
        return True
