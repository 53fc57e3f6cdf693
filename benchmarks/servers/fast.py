"""FastMCP on uvloop, with JSON replies and no request logging."""

import uvloop
from fastmcp import FastMCP

server = FastMCP("bench")


@server.tool
async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


if __name__ == "__main__":
    uvloop.run(server.run_async(show_banner=False, log_level="WARNING"))
else:
    app = server.http_app(json_response=True)
