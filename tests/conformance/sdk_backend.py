"""A backend written with the official Python SDK, for the gateway's check."""

import os

import anyio
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("sdk")


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
async def hang(ctx: Context) -> str:
    await ctx.report_progress(1)
    await anyio.sleep(600)
    return "never"


@server.resource("note://motto")
def motto() -> str:
    return "Keep going"


@server.prompt()
def greet(name: str) -> str:
    return f"Hello, {name}"


if __name__ == "__main__":
    server.run()
