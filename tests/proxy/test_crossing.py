"""What a backend offers crosses a proxy whole, in all four pairings of eras."""

from typing import Literal

import pytest
import trio
import trio.testing

from mcpipe import (
    Client,
    Context,
    Identity,
    McpError,
    Proxy,
    ResourceLink,
    Server,
    Text,
    ToolResult,
)
from mcpipe.errors import INVALID_PARAMS, METHOD_NOT_FOUND, RESOURCE_NOT_FOUND


async def test_listings_follow_pages_and_keep_unknown_fields(connect, backend, gateway):
    schema = {"type": "object", "anyOf": [{"required": ["a"]}], "x-vendor": 1}
    for name in "abcde":
        backend.add_tool(lambda arguments: arguments, name=name, input_schema=schema, meta={"k": 1})

    @backend.use
    async def add_field(request, call_next):
        result = await call_next(request)
        if request.method == "tools/list":
            return {**result, "tools": [{**tool, "future": [1]} for tool in result["tools"]]}
        return result

    async with connect(gateway) as client:
        tools = await client.list_tools()
    assert [tool.name for tool in tools] == [f"far_{name}" for name in "abcde"]
    assert (tools[4].input_schema, tools[4].meta) == (schema, {"k": 1})
    assert tools[4].extra == {"future": [1]}


async def test_results_meta_and_links_cross(connect, backend, gateway):
    backend.add_resource("notes://today", "rain")

    @backend.tool
    async def link(ctx: Context):
        blocks = [Text(ctx.meta["trace"], extra={"future": 1}), ResourceLink("notes://today")]
        return ToolResult(blocks, structured_content={"n": 1}, meta={"cost": 2}, extra={"x": 3})

    async with connect(gateway) as client:
        result = await client.call_tool("far_link", meta={"trace": "t1"})
        [contents] = await client.read_resource(result.content[1].uri)
    assert result.content[0] == Text("t1", extra={"future": 1})
    assert (result.structured_content, result.meta, result.extra) == (
        {"n": 1},
        {"cost": 2},
        {"x": 3},
    )
    assert (contents.uri, contents.text) == ("notes://far/today", "rain")


async def test_templates_prompts_and_completions_cross(connect, backend, gateway):
    @backend.resource("paint://{color}")
    def paint(color: Literal["red", "rose", "blue"]):
        return color

    @backend.prompt
    def greet(tone: Literal["warm", "dry"]):
        return f"Say hello, {tone}"

    async with connect(gateway) as client:
        [template] = await client.list_resource_templates()
        assert template.uri_template == "paint://far/{color}"
        assert (await client.read_resource("paint://far/red"))[0].text == "red"
        colors = await client.complete("color", "r", template=template.uri_template)
        assert colors.values == ["red", "rose"]
        assert (await client.complete("tone", "w", prompt="far_greet")).values == ["warm"]
        prompt = await client.get_prompt("far_greet", {"tone": "dry"})
        assert prompt.messages[0].text == "Say hello, dry"


async def test_errors_keep_their_codes(connect, backend, gateway):
    backend.add_resource("notes://today", "rain")

    @backend.tool
    def refuse():
        raise McpError(4711, "No", {"why": "because"})

    async with connect(gateway) as client:
        with pytest.raises(McpError) as refused:
            await client.call_tool("far_refuse")
        with pytest.raises(McpError) as unknown:
            await client.call_tool("far_nothing")
        with pytest.raises(McpError) as missing:
            await client.read_resource("notes://far/never")
    assert refused.value.to_wire() == {"code": 4711, "message": "No", "data": {"why": "because"}}
    assert unknown.value.code == INVALID_PARAMS
    assert (missing.value.code, missing.value.data) == (
        RESOURCE_NOT_FOUND,
        {"uri": "notes://far/never"},
    )


async def test_progress_and_logs_arrive_in_order(connect, backend, gateway):
    @backend.tool
    async def work(ctx: Context):
        await ctx.debug("too quiet")
        for step in range(600):
            await ctx.progress(step)
        await ctx.warning("nearly")

    heard = []
    async with connect(
        gateway, on_log=lambda log: heard.append(log.data), log_level="info"
    ) as client:
        await client.call_tool("far_work", on_progress=lambda p: heard.append(p.progress))
    assert heard == [*range(600), "nearly"]


async def test_a_backend_is_not_offered_the_tasks_extension():
    backend, key = Server("backend"), "io.modelcontextprotocol/clientCapabilities"

    @backend.tool
    async def offered(ctx: Context):
        return ctx.client_capabilities["extensions"]

    meta = {key: {"extensions": {"io.modelcontextprotocol/tasks": {}, "acme/x": {}}}}
    async with Client(Proxy(backend)) as client:
        assert (await client.call_tool("offered", meta=meta)).structured_content == {"acme/x": {}}


async def test_cancellation_reaches_the_backend(connect, backend, gateway):
    started, stopped = trio.Event(), trio.Event()

    @backend.tool
    async def hang():
        started.set()
        try:
            await trio.sleep_forever()
        finally:
            stopped.set()

    async with connect(gateway) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "far_hang")
            await started.wait()
            nursery.cancel_scope.cancel()
        with trio.fail_after(10):
            await stopped.wait()


async def test_list_changes_are_relayed_and_drop_the_cached_list(connect, backend, gateway):
    backend.add_tool(lambda: 1, name="one")
    async with connect(gateway) as client:
        assert len(await client.list_tools()) == 1
        async with client.listen(tools=True) as changes:
            await trio.testing.wait_all_tasks_blocked()
            backend.add_tool(lambda: 2, name="two")
            backend.remove_tool("one")
            with trio.fail_after(10):
                assert (await anext(changes)).method == "notifications/tools/list_changed"
        assert [tool.name for tool in await client.list_tools()] == ["far_two"]
        assert (await client.call_tool("far_two")).text == "2"


async def test_a_subscription_lasts_until_its_last_user_leaves(connect, backend, gateway):
    backend.add_resource("notes://today", "rain")
    subscriptions = []

    @backend.use
    async def count(request, call_next):
        subscriptions.extend([request.method] * (request.method == "resources/subscribe"))
        return await call_next(request)

    uris = ["notes://far/today"]
    async with connect(gateway) as one, connect(gateway) as other:
        async with one.listen(uris=uris) as changes:
            async with other.listen(uris=uris):
                pass
            await trio.testing.wait_all_tasks_blocked()
            backend.notify_resource_updated("notes://today")
            with trio.fail_after(10):
                assert (await anext(changes)).params == {"uri": "notes://far/today"}
        assert len(subscriptions) == 1
        await trio.testing.wait_all_tasks_blocked()
        async with one.listen(uris=uris):
            assert len(subscriptions) == 2


async def test_served_directly_it_passes_on_instructions_and_unknown_methods(connect, backend):
    backend.add_tool(lambda: 1, name="one")
    backend.method("acme/stats")(lambda request: {"asked": request.params["what"]})
    async with connect(Proxy(backend)) as client:
        assert client.instructions == "Be brief."
        assert "tools" in client.capabilities
        assert "prompts" not in client.capabilities
        assert await client.request("acme/stats", {"what": "load"}) == {"asked": "load"}
        with pytest.raises(McpError) as unknown:
            await client.request("acme/nothing")
    assert unknown.value.code == METHOD_NOT_FOUND


async def test_an_unprefixed_proxy_does_not_swallow_a_siblings_template(connect, backend):
    backend.add_resource("notes://today", "rain")
    sibling, gateway = Server("sibling"), Server("gateway")
    sibling.add_resource("echo://{word}", lambda word: word)
    gateway.mount(Proxy(backend))
    gateway.mount(sibling)
    async with connect(gateway) as client:
        assert (await client.read_resource("echo://hi"))[0].text == "hi"


async def test_a_mounts_scopes_and_exclusions_hold_for_a_backend(connect, backend):
    backend.add_tool(lambda: 1, name="one")
    backend.add_resource("files://{+path}", lambda path: path)
    gateway = Server("gateway")
    gateway.mount(Proxy(backend), "far", scopes={"far"}, exclude=["files://secret/*"])
    async with connect(gateway, identity=Identity("bob")) as client:
        assert await client.list_tools() == []
        with pytest.raises(McpError, match="Insufficient scope"):
            await client.call_tool("far_one")
    async with connect(gateway, identity=Identity("ann", {"far"})) as client:
        assert (await client.read_resource("files://far/open/a"))[0].text == "open/a"
        with pytest.raises(McpError, match="not found"):
            await client.read_resource("files://far/secret/a")
