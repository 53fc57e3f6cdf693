"""What a request is about, for middleware that treats tools and methods differently."""

from mcpipe.pipeline.request import Request
from mcpipe.protocol.types import ToolInfo
from mcpipe.routing.methods import METHODS
from mcpipe.routing.router import Router

#: The methods that change nothing.
READS = frozenset(
    (
        *("tools/list", "prompts/list", "resources/list", "resources/templates/list"),
        *("resources/read", "prompts/get", "completion/complete"),
    )
)
OTHER = "_OTHER"

_NOTIFICATIONS = frozenset(
    f"notifications/{name}"
    for name in ("initialized", "cancelled", "progress", "roots/list_changed")
)


async def tool_of(request: Request) -> ToolInfo | None:
    """Return the tool that is being called. One that is unknown or forbidden raises."""
    if request.method != "tools/call" or request.catalogue is None:
        return None
    return ToolInfo.from_wire((await request.catalogue.find(request)).definition)


def labels_of(request: Request) -> tuple[str, str]:
    """Return the method, and the tool or prompt. A name that a caller made up becomes OTHER."""
    method, router = request.method, request.catalogue
    name = (request.name or OTHER) if method in ("tools/call", "prompts/get") else ""
    if not isinstance(router, Router):  # A client's requests are the program's own.
        return method, name
    if name:
        entry = router.peek(request)
        return method, name if entry and not entry.guessed else OTHER
    known = method in router.methods or method in router.responders or method in _NOTIFICATIONS
    return method if known or router.get(METHODS, method) else OTHER, ""
