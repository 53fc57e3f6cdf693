"""A backend that is down, slow, crashed or malformed affects only its own calls."""

import os
import sys
from pathlib import Path

import pytest
import trio

from mcpipe import Client, Command, Context, Identity, McpError, Proxy, Server
from mcpipe.errors import UNAVAILABLE
from tests.conftest import LEGACY, MODERN


@pytest.fixture
def blocker(tmp_path):
    return tmp_path / "blocker"


@pytest.fixture
def flaky(backend_era, blocker):
    script = str(Path(__file__).with_name("flaky_backend.py"))
    command = Command(sys.executable, script, backend_era, str(blocker))
    server = Server("gateway")
    server.add_tool(lambda: "fine", name="own")
    server.mount(Proxy(command, name="flaky", startup_wait=60), "far")
    return server


async def until_listed(client, changes, name):
    with trio.fail_after(60):
        while name not in [tool.name for tool in await client.list_tools()]:
            await anext(changes)


async def test_a_crashed_backend_is_restarted_and_always_reaped(flaky):
    async with Client(flaky, protocol_version=LEGACY) as old, Client(flaky) as new:
        first = int((await old.call_tool("far_pid")).text)
        assert int((await new.call_tool("far_pid")).text) == first
        async with new.listen(tools=True) as changes:
            with pytest.raises(McpError, match="'flaky' is unavailable") as crashed:
                await new.call_tool("far_crash")
            assert crashed.value.code == UNAVAILABLE
            assert (await new.call_tool("own")).text == "fine"
            with trio.fail_after(60):
                await anext(changes)
            await until_listed(new, changes, "far_pid")
        second = int((await old.call_tool("far_pid")).text)
    assert second != first
    for pid in (first, second):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_a_backend_that_is_down_at_start(flaky, blocker, caplog):
    blocker.touch()
    async with Client(flaky) as client, client.listen(tools=True) as changes:
        assert [tool.name for tool in await client.list_tools()] == ["own"]
        with pytest.raises(McpError, match="unavailable") as down:
            await client.call_tool("far_pid")
        assert "hunter2" not in str(down.value.to_wire())
        assert "cannot start" in caplog.text
        blocker.unlink()
        await until_listed(client, changes, "far_pid")
        assert not (await client.call_tool("far_pid")).is_error


async def test_a_silent_backend_holds_listings_up_only_at_start(connect, autojump_clock):
    async def never(request, call_next):
        await trio.sleep_forever()

    gateway, well = Server("gateway"), Server("well")
    well.add_resource("notes://a", "a")
    gateway.mount(Proxy(Server("silent", middleware=[never])), "silent")
    gateway.mount(Proxy(well), "well")
    async with connect(gateway) as client:
        assert trio.current_time() <= 10
        for _ in range(100):
            before = trio.current_time()
            assert [each.uri for each in await client.list_resources()] == ["notes://well/a"]
            assert trio.current_time() == before
            await trio.sleep(3)


async def test_malformed_entries_are_left_out_alone(connect, backend, gateway):
    backend.add_tool(lambda: 1, name="good")

    @backend.use
    async def spoil(request, call_next):
        result = await call_next(request)
        if request.method != "tools/list":
            return result
        bad = [{"name": 5}, {"name": "no_schema"}, {"name": "odd", "inputSchema": []}]
        return {"tools": [*bad, {**result["tools"][0], "description": None}]}

    async with connect(gateway) as client:
        [tool] = (await client.request("tools/list"))["tools"]
    assert tool["name"] == "far_good"
    assert "description" not in tool


async def test_connections_for_each_identity_are_separate_and_close_when_idle(autojump_clock):
    backend, open_now = Server("backend", protocol_versions=[LEGACY]), []

    @backend.tool
    async def count(ctx: Context) -> int:
        ctx.session["n"] = ctx.session.get("n", 0) + 1
        return ctx.session["n"]

    proxy = Proxy(backend, per_identity=True, idle_timeout=100)
    async with (
        Client(proxy, identity=Identity("ann")) as ann,
        Client(proxy, identity=Identity("ann"), protocol_version=LEGACY) as ann_again,
        Client(proxy, protocol_version=LEGACY) as anonymous,
        Client(proxy, protocol_version=LEGACY) as another,
        Client(proxy, protocol_version=MODERN) as stateless,
        Client(proxy, protocol_version=MODERN) as stateless_too,
    ):
        for client in (ann, ann_again, anonymous, another, stateless, stateless_too):
            open_now.append((await client.call_tool("count")).text)
        assert open_now == ["1", "2", "1", "1", "1", "2"]
        await trio.sleep(130)
        assert not backend.lifespan.running
        assert (await ann.call_tool("count")).text == "1"


async def test_an_idle_connection_makes_room_for_a_new_caller(backend):
    backend.add_tool(lambda: 1, name="one")
    proxy = Proxy(backend, per_identity=True, max_connections=1)
    async with Client(proxy, identity=Identity("ann")) as ann:
        async with Client(proxy, identity=Identity("bob")) as bob:
            assert [(await c.call_tool("one")).text for c in (ann, bob, ann)] == ["1"] * 3
