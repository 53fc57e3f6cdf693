"""Two servers composed behind one pipeline. `make demo` serves this with hypercorn."""

import json
import logging
import sys
from typing import Annotated

from mcpipe import Context, Field, Server, ToolError
from mcpipe.middleware import ErrorMapping, Logging, OnCall, RateLimit, Recovery, Timing

math = Server("math")


@math.tool(read_only=True)
async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@math.resource("table://{n}{?upto}", mime_type="text/plain")
def table(n: int, upto: Annotated[int, Field(le=100)] = 10) -> str:
    """A multiplication table."""
    return "\n".join(f"{n} x {i} = {n * i}" for i in range(1, upto + 1))


people = Server("people")
DESKS = {"ada": "2.14", "grace": "3.01"}


@people.tool(read_only=True)
async def desk(name: str) -> str:
    """Find where someone sits."""
    return DESKS[name]


@people.tool(destructive=True)
async def vacate(name: str, ctx: Context) -> str:
    """Free someone's desk, after asking."""
    answer = await ctx.elicit(f"Free desk {DESKS[name]}?", bool)
    if not (answer.accepted and answer.value):
        raise ToolError("Not confirmed")
    return f"Desk {DESKS.pop(name)} is free"


server = Server("company", version="1.0.0")
server.use(
    Logging(),
    Timing(),
    OnCall(print),
    RateLimit(rate=50, burst=100),
    Recovery(),
    ErrorMapping({KeyError: "No such person"}),
)
server.mount(math, prefix="math")
server.import_server(people, prefix="hr")
app = server.asgi()


def how_to_call(port: int) -> str:
    version = "2026-07-28"
    meta = {
        "io.modelcontextprotocol/protocolVersion": version,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "math_add", "arguments": {"a": 2, "b": 3}, "_meta": meta}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    return (
        f"curl http://127.0.0.1:{port}/mcp -H 'Content-Type: application/json' \\\n"
        f"  -H 'MCP-Protocol-Version: {version}' \\\n"
        "  -H 'Mcp-Method: tools/call' -H 'Mcp-Name: math_add' \\\n"
        f"  -d '{body}'"
    )


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8000
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    print(f"Point any MCP client at http://127.0.0.1:{port}/mcp, or try:\n", flush=True)
    print(how_to_call(port), end="\n\n", flush=True)
    server.run("http", port=port)
