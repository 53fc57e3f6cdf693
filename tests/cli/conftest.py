import subprocess

import pytest

from tests.processes import MCPIPE

SHOP = """
import sys
from mcpipe import Context, Server, ToolError
from mcpipe.middleware import Logging, Timing

print("imported")
math = Server("math", middleware=[Timing()])

@math.tool(read_only=True)
async def add(a: int, b: int = 1) -> int:
    "Add two integers."
    return a + b

server = Server("shop", version="2.0", instructions="Be brief.", middleware=[Logging()])
server.mount(math, prefix="math")

@server.tool
async def echo(text: str, tags: list[str] = ()) -> str:
    "Repeat."
    return " ".join([text, *tags])

@server.tool
async def order(ctx: Context) -> str:
    "Ask how many."
    await ctx.progress(1, total=2)
    answer = await ctx.elicit("How many?", int)
    if not answer.accepted:
        raise ToolError("Nothing ordered")
    return f"{answer.value} ordered"

@server.resource("menu://today")
def menu() -> str:
    return "soup"

@server.resource("logo://{size}")
def logo(size: int) -> bytes:
    return b"\\xff" * size

@server.prompt
def greet(name: str) -> str:
    return f"Hello, {name}"

if __name__ == "__main__":
    server.run()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    return tmp_path


@pytest.fixture
def mcpipe(folder):
    def run(*arguments, input="", text=True):
        command = [*MCPIPE, *arguments]
        options = {"input": input if text else None, "text": text, "timeout": 60}
        return subprocess.run(command, cwd=folder, capture_output=True, **options)

    return run
