"""A backend written with the official Python SDK, on stdio or on TRANSPORT and PORT."""

import sys

import anyio
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel

server = MCPServer("sdk")


@server.tool()
def add(a: int, b: int) -> int:
    return a + b


class Person(BaseModel):
    name: str


@server.tool()
async def ask(ctx: Context) -> str:
    return (await ctx.elicit("Who?", Person)).data.name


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
    if sys.argv[1:]:
        server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
