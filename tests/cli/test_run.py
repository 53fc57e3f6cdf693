import contextlib
import importlib.metadata
import json

import trio

from mcpipe import Client, Command, McpError
from tests.processes import MCPIPE, mcpipe_http
from tests.wire import PATIENCE, initialize


def test_version(mcpipe):
    assert importlib.metadata.version("mcpipe") in mcpipe("--version").stdout


def test_the_log_has_a_level_and_can_be_json(mcpipe):
    hello = json.dumps(initialize())
    line = mcpipe("run", "shop.py", "--log-json", input=hello).stderr.splitlines()[-1]
    assert json.loads(line).items() >= {"level": "info", "mcp_method": "initialize"}.items()
    assert mcpipe("run", "shop.py", "--log-level", "error", input=hello).stderr == "imported\n"


def test_debug_shows_the_traceback(mcpipe, folder):
    (folder / "bad.py").write_text("1 / 0")
    assert "Traceback" in mcpipe("run", "bad.py", "--log-level", "debug").stderr


async def sees_the_edit(folder, add):
    """Save a mistake and then a change, until the change shows."""
    source = (folder / "shop.py").read_text()
    assert await add() == "3"
    with trio.fail_after(PATIENCE):
        (folder / "shop.py").write_text("def broken(:")
        while await add() == "3":
            await trio.sleep(0.1)
        (folder / "shop.py").write_text(source.replace("a + b", "a * b"))
        while await add() != "2":
            await trio.sleep(0.1)


async def test_reload_keeps_a_stdio_hosts_connection(connect, folder):
    async with connect(Command(*MCPIPE, "run", "shop.py", "--reload", cwd=folder)) as client:

        async def add():
            with contextlib.suppress(McpError):
                return (await client.call_tool("math_add", {"a": 2})).text

        assert client.instructions == "Be brief."
        async with client.listen(tools=True) as changes:
            await sees_the_edit(folder, add)
            assert (await anext(changes)).method == "notifications/tools/list_changed"


async def test_reload_restarts_an_http_server(folder):
    with mcpipe_http("run", "shop.py", "--reload", cwd=folder) as url:

        async def add():
            with contextlib.suppress(McpError):
                async with Client(url) as client:
                    return (await client.call_tool("math_add", {"a": 2})).text

        await sees_the_edit(folder, add)
    assert await add() is None
