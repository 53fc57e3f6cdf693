"""The official Python SDK on uvloop, with JSON replies and no request logging."""

from mcp.server import MCPServer

server = MCPServer("bench", log_level="WARNING")


@server.tool()
async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


if __name__ == "__main__":
    import uvloop  # Only here: under hypercorn it would count as memory, and do nothing.

    uvloop.run(server.run_stdio_async())
else:
    app = server.streamable_http_app(json_response=True)
