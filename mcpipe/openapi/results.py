"""An API's reply as a tool's result or a resource's contents."""

import contextlib

from mcpipe.openapi import media
from mcpipe.openapi.api import Reply
from mcpipe.protocol import codec
from mcpipe.protocol.content import Audio, EmbeddedResource, Image, ResourceContents, ToolResult
from mcpipe.protocol.errors import McpError

_MAX_DEPTH = 100


def tool_result(reply: Reply, uri: str, *, wrap: bool) -> ToolResult:
    """With `wrap`, even an object goes under "result", as the output schema says."""
    kind = media.essence(reply.content_type)
    if not reply.data:
        return ToolResult(f"HTTP {reply.status} {reply.reason}".strip())
    if media.is_json(kind):
        with contextlib.suppress(McpError):
            value = codec.decode(reply.data)
            if not codec.too_deep(reply.data, value, _MAX_DEPTH):
                whole = value if type(value) is dict and not wrap else {"result": value}
                return ToolResult(reply.text, structured_content=whole)
    if _is_text(reply):
        return ToolResult(reply.text)
    if kind.startswith("image/"):
        return ToolResult(Image(reply.data, kind))
    if kind.startswith("audio/"):
        return ToolResult(Audio(reply.data, kind))
    return ToolResult(EmbeddedResource(contents(reply, uri)))


def contents(reply: Reply, uri: str) -> ResourceContents:
    kind = media.essence(reply.content_type)
    if _is_text(reply):
        return ResourceContents(uri, reply.text, mime_type=kind or "text/plain")
    return ResourceContents(uri, blob=reply.data, mime_type=kind or media.BINARY)


def _is_text(reply: Reply) -> bool:
    return media.is_text(reply.content_type) if reply.content_type else "\ufffd" not in reply.text
