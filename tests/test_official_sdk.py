"""The official Python SDK's client calls a mounted tool."""

import sys

import mcp
import pytest
import trio

from tests.conftest import LEGACY, MODERN
from tests.processes import free_port, listening
from tests.transports import served
from tests.wire import PATIENCE


@pytest.fixture(scope="module")
def url():
    port = free_port()
    command = [sys.executable, "-m", "hypercorn", "-k", "trio", "-b", f"127.0.0.1:{port}"]
    with listening([*command, "tests.transports.served:app"], port):
        yield f"http://127.0.0.1:{port}/mcp"


def stdio(*versions):
    return mcp.StdioServerParameters(command=sys.executable, args=[served.__file__, *versions])


async def use(target, mode):
    """Call the server's tools, and return the revision that was spoken."""
    with trio.fail_after(PATIENCE):
        async with mcp.Client(target, mode=mode) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert tools["kit_add"].description == "Add two integers."
            result = await client.call_tool("kit_add", {"a": 2, "b": 3})
            assert (result.content[0].text, result.is_error) == ("5", False)
            refused = await client.call_tool("kit_add", {"a": "two", "b": 3})
            assert refused.is_error and "a: expected integer" in refused.content[0].text
            return client.protocol_version


@pytest.mark.parametrize(("mode", "spoken"), [("legacy", LEGACY), ("auto", MODERN)])
async def test_over_stdio(mode, spoken):
    assert await use(stdio(), mode) == spoken


@pytest.mark.parametrize(("mode", "spoken"), [("legacy", LEGACY), ("auto", MODERN)])
async def test_over_hypercorn(url, mode, spoken):
    assert await use(url, mode) == spoken


@pytest.mark.parametrize("version", ["2024-11-05", "2025-06-18", MODERN])
async def test_a_narrowed_server_over_stdio(version):
    assert await use(stdio(version), "auto") == version


@pytest.mark.parametrize("version", ["2025-03-26", LEGACY, MODERN])
async def test_a_narrowed_server_over_http(nursery, version):
    server = served.build(protocol_versions=[version])
    url = await nursery.start(
        lambda task_status: server.serve_http(port=0, task_status=task_status)
    )
    assert await use(url, "auto") == version
