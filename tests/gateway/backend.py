"""A backend for the gateway's tests, which tells how it was started."""

import json
import os
import sys

from mcpipe import Server

server = Server("backend")
server.add_resource("note://motto", "Keep going", name="motto", mime_type="text/plain")


@server.tool(read_only=True)
async def started() -> str:
    return json.dumps(
        {"args": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd(), "pid": os.getpid()}
    )


@server.tool(read_only=True)
async def add(a: int, b: int) -> int:
    return a + b


@server.tool(destructive=True)
async def wipe() -> str:
    return "wiped"


if __name__ == "__main__":
    server.run()
