"""Failures on the client's side of a connection."""

from mcpipe.protocol.errors import FAILED, McpError


class ProtocolError(McpError):
    """The server sent something that the protocol does not allow."""

    def __init__(self, message: str) -> None:
        super().__init__(FAILED, message)
