"""Failures on the client's side of a connection."""

from collections.abc import Callable
from typing import Any, TypeVar

from mcpipe.protocol.errors import FAILED, TIMED_OUT, UNAVAILABLE, McpError
from mcpipe.protocol.jsonrpc import Json

T = TypeVar("T")


class ProtocolError(McpError):
    """The server sent something that the protocol does not allow."""

    def __init__(self, message: str) -> None:
        super().__init__(FAILED, message)


class ConnectionFailed(McpError):
    """The server cannot be reached, or no longer. A call that this ends may have run."""

    def __init__(self, message: str) -> None:
        super().__init__(UNAVAILABLE, message)


class CommandNotFound(ConnectionFailed):
    """The server's program could not be started."""


class ProcessExited(ConnectionFailed):
    """The server's process ended. `status` is negative for a signal; `stderr` is its last lines."""

    def __init__(self, program: str, status: int, stderr: str) -> None:
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        super().__init__(f"{program} {how}" + (f": {stderr}" if stderr else ""))
        self.status = status
        self.stderr = stderr


class HttpStatusError(ConnectionFailed):
    """The server refused with an HTTP `status`. `challenge` is its WWW-Authenticate header."""

    def __init__(self, message: str, status: int, challenge: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.challenge = challenge


def timed_out(what: str, seconds: float | None) -> McpError:
    return McpError(TIMED_OUT, f"{what} got no answer within {seconds:g} s (timeout)")


def typed(read: Callable[[Any], T], sent: Json, field: str | None = None) -> T:
    """Read what a server sent, or one field of it."""
    try:
        return read(sent if field is None else sent[field])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ProtocolError(f"The server's message is malformed: {error!r:.200}") from error
