"""The client against a server written with the official Python SDK, on each of its transports."""

import contextlib
import subprocess
import sys

import pytest

from mcpipe import Client, Command, Proxy
from tests.conftest import LEGACY, MODERN
from tests.processes import ROOT, free_port, listening

SCRIPT = ROOT / "tests/conformance/sdk_backend.py"


@contextlib.contextmanager
def sdk_target(transport):
    if transport == "stdio":
        yield Command(sys.executable, SCRIPT)
        return
    port = free_port()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with listening([sys.executable, SCRIPT, transport, str(port)], port, **quiet):
        yield f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"


@pytest.fixture(scope="module", params=["stdio", "streamable-http", "sse"])
def target(request):
    with sdk_target(request.param) as target:
        yield target


async def use(client):
    assert "add" in [tool.name for tool in await client.list_tools()]
    assert (await client.call_tool("add", {"a": 2, "b": 3})).structured_content == {"result": 5}
    assert (await client.call_tool("add", {"a": "two"})).is_error
    assert (await client.read_resource("note://motto"))[0].text == "Keep going"
    assert (await client.get_prompt("greet", {"name": "Ада"})).messages[0].text == "Hello, Ада"


@pytest.mark.parametrize("version", [None, LEGACY])
async def test_directly(target, version):
    async with Client(target, protocol_version=version, timeout=60) as client:
        await use(client)


async def test_a_modern_caller_gets_a_legacy_backends_tools_and_questions(target):
    proxy = Proxy(target, backend_version=LEGACY, startup_wait=60)
    async with Client(proxy, protocol_version=MODERN, on_elicit=lambda _: "Ada") as client:
        await use(client)
        assert (await client.call_tool("ask")).text == "Ada"
