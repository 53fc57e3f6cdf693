"""Authentication at the HTTP edge: on every request, before its body is read."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from mcpipe.pipeline import tasks
from mcpipe.pipeline.caller import HttpRequest, Identity
from mcpipe.pipeline.failures import logger
from mcpipe.protocol.errors import Forbidden
from mcpipe.transports.http_io import Header, HttpError

Authenticate: TypeAlias = Callable[[HttpRequest], Identity | Awaitable[Identity]]


class Doorkeeper:
    def __init__(self, authenticate: Authenticate | None) -> None:
        self._authenticate = authenticate

    def document(self, request: HttpRequest) -> bytes | None:
        """Return the public metadata document at the request's path, if there is one."""
        return None

    async def identify(self, request: HttpRequest) -> Identity | None:
        """Return who is calling, or raise the HttpError that turns them away."""
        if self._authenticate is None:
            return None
        try:
            identity = await tasks.call(self._authenticate, request)
            if not isinstance(identity, Identity):
                raise TypeError(f"authenticate returned {type(identity).__name__}")
        except Exception as error:
            logger.info("Authentication failed: %r", error)
            challenge = [(b"www-authenticate", b"Bearer")]
            raise HttpError(401, b'{"error":"unauthorized"}', challenge) from error
        return identity

    def step_up(self, request: HttpRequest, error: Forbidden) -> list[Header]:
        """Return the headers of the 403 for a caller who lacks a scope."""
        return [(b"www-authenticate", b'Bearer error="insufficient_scope"')]
