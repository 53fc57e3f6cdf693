"""A gateway from Python: a config's servers, with middleware and a tool of its own.

`python examples/gateway.py` serves it over stdio. So that the example needs nothing else, its one
backend is this same file, started with the argument `notes`.
"""

import sys

from mcpipe import Context, Server
from mcpipe.gateway import Gateway
from mcpipe.middleware import Logging

# `Gateway("mcp.json")` reads the same from a file.
CONFIG = {
    "mcpServers": {"notes": {"command": sys.executable, "args": [__file__, "notes"]}},
    "mcpipe": {
        "rate_limit": {"rate": 10, "burst": 20},
        "tools": {"deny": ["notes_clear"]},
        "resource_tools": True,
        "servers": {"notes": {"startup_wait": 30}},
    },
}

server = Gateway(CONFIG)
server.use(Logging())


@server.tool(read_only=True)
async def whoami(ctx: Context) -> str:
    """Say whom the gateway takes you for."""
    return str(ctx.identity or "anonymous")


def notes_server() -> Server:
    notes: list[str] = []
    backend = Server("notes")

    @backend.tool(destructive=False)
    async def add(text: str) -> int:
        """Keep a note, and return how many there are."""
        notes.append(text)
        return len(notes)

    @backend.tool(destructive=True)
    async def clear() -> None:
        """Forget every note."""
        notes.clear()

    @backend.resource("notes://all", mime_type="text/plain")
    async def everything() -> str:
        return "\n".join(notes)

    return backend


if __name__ == "__main__":
    (notes_server() if sys.argv[1:] == ["notes"] else server).run()
