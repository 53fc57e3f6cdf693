import pytest
import trio

from mcpipe import Client, Command, Context, Identity, Proxy, Server, ToolError
from mcpipe.gateway import ResourceTools

LIST, READ = "list_mcp_resources", "read_mcp_resource"


def library():
    server = Server("library")
    server.add_resource(
        "doc://guide", "Read me", name="guide", mime_type="text/markdown", description="How\nto"
    )
    server.add_resource("doc://logo", b"\x89PNG", name="logo", mime_type="image/png")
    return server


def listing(*resources):
    """A server that lists exactly these, or raises what it is given."""

    async def answer(request, call_next):
        if request.method != "resources/list":
            return await call_next(request)
        if isinstance(resources[0], Exception):
            raise resources[0]
        return {"resources": list(resources)}

    return Server("fixed", middleware=[answer])


def front(**children):
    server = Server("front")
    ResourceTools().register(server)
    for prefix, child in children.items():
        server.mount(child, prefix)
    return server


async def test_with_no_server_both_tools_exist_are_read_only_and_say_so(connect):
    async with connect(front()) as client:
        tools = await client.list_tools()
        listed = await client.call_tool(LIST)
        read = await client.call_tool(READ, {"server": "a", "uri": "doc://x"})
    assert {t.name: t.annotations["readOnlyHint"] for t in tools} == {LIST: True, READ: True}
    assert (listed.text, listed.is_error) == ("No MCP server is connected.", False)
    assert (read.text, read.is_error) == ("Unknown server 'a'. No MCP server is connected.", True)


@pytest.mark.parametrize("wrap", [lambda server: server, Proxy], ids=["mounted", "proxied"])
async def test_resources_are_listed_and_read(connect, wrap):
    server = front(a=wrap(library()), b=wrap(library()))
    async with connect(server) as client:

        async def read(name, uri):
            result = await client.call_tool(READ, {"server": name, "uri": uri})
            return result.text, result.is_error

        lines = (await client.call_tool(LIST)).text.splitlines()
        assert lines == [
            "a doc://a/guide — guide (text/markdown): How to",
            "a doc://a/logo — logo (image/png)",
            "b doc://b/guide — guide (text/markdown): How to",
            "b doc://b/logo — logo (image/png)",
        ]
        assert (await client.call_tool(LIST, {"server": "b"})).text.splitlines() == lines[2:]
        assert await read("a", "doc://a/guide") == await read("a", "doc://guide")
        assert await read("a", "doc://guide") == ("Read me", False)
        blob = "[Binary resource doc://b/logo: image/png, 4 bytes]"
        assert await read("b", "doc://b/logo") == (blob, False)
        assert await read("c", "doc://a/guide") == (
            "Unknown server 'c'. The servers are: a, b.",
            True,
        )
        for uri in ("doc://a/nothing", "doc://b/guide", "nonsense"):
            text, is_error = await read("a", uri)
            assert is_error and "not found" in text
        assert (await client.call_tool(LIST, {"server": "c"})).is_error


async def test_an_unprefixed_uri_is_read_only_from_the_server_that_has_it(connect):
    web = Server("web")
    web.add_resource("https://example.com/page", "A page")
    server = front(a=library(), web=web)
    server.add_resource("own://note", "Mine")
    async with connect(server) as client:
        lines = (await client.call_tool(LIST)).text.splitlines()
        assert [line.split()[0] for line in lines] == ["front", "a", "a", "web"]
        page = {"uri": "https://example.com/page"}
        assert (await client.call_tool(READ, {"server": "web", **page})).text == "A page"
        assert (await client.call_tool(READ, {"server": "a", **page})).is_error
        assert (
            await client.call_tool(READ, {"server": "front", "uri": "own://note"})
        ).text == "Mine"


async def test_a_failing_server_adds_a_line_and_the_others_still_list(connect):
    server = front(
        down=Proxy(Command("no-such-command-anywhere"), name="down"),
        broken=listing(RuntimeError("password=hunter2")),
        a=library(),
    )
    async with connect(server) as client:
        listed = await client.call_tool(LIST)
        alone = await client.call_tool(LIST, {"server": "down"})
        read = await client.call_tool(READ, {"server": "down", "uri": "doc://down/guide"})
    assert not listed.is_error
    assert listed.text.splitlines()[:3] == [
        "down — error: The backend 'down' is unavailable",
        "broken — error: Internal error",
        "a doc://a/guide — guide (text/markdown): How to",
    ]
    assert alone.is_error and alone.text == listed.text.splitlines()[0]
    assert read.is_error and "unavailable" in read.text


@pytest.mark.parametrize("scopes, allowed", [((), False), (("wall", "secret"), True)])
async def test_scopes_and_middleware_above_the_tools_still_apply(connect, scopes, allowed):
    seen = []

    async def record(request, call_next):
        seen.append((request.method, request.identity.subject))
        return await call_next(request)

    child = library()
    child.add_resource("doc://secret", "Hush", scopes={"secret"})
    server = Server("outer", middleware=[record])
    server.mount(front(), "tools")
    server.mount(child, "a")
    server.mount(library(), "walled", scopes={"wall"})
    async with connect(server, identity=Identity("ann", scopes)) as client:
        text = (await client.call_tool(f"tools_{LIST}")).text
        assert ("secret" in text, "walled" in text) == (allowed, allowed)
        for name, uri in ("a", "doc://a/secret"), ("walled", "doc://walled/guide"):
            result = await client.call_tool(f"tools_{READ}", {"server": name, "uri": uri})
            assert result.is_error is not allowed
        await client.call_tool(f"tools_{READ}", {"server": "a", "uri": "doc://a/guide"})
    assert {("resources/list", "ann"), ("resources/read", "ann")} <= set(seen)


async def test_a_resource_may_ask_the_caller(connect):
    child = Server("child")

    @child.resource("doc://greeting")
    async def greeting(ctx: Context) -> str:
        return f"Hello, {(await ctx.elicit('Name?', str)).value}"

    async with connect(front(a=child), on_elicit=lambda question: "Ada") as client:
        result = await client.call_tool(READ, {"server": "a", "uri": "doc://a/greeting"})
    assert result.text == "Hello, Ada"


async def test_direct_use_over_clients(connect):
    bare = listing(
        {"uri": "x://1", "name": ""},
        {"uri": "x://2", "name": "two", "description": "Second"},
    )
    clients = {}
    tools = ResourceTools(clients)
    assert (await tools.list_mcp_resources()).text == "No MCP server is connected."
    async with connect(library()) as closed:
        pass
    async with connect(library()) as a, connect(bare) as b, connect(listing(ToolError("No"))) as c:
        clients.update(closed=closed, a=a, b=b, c=c)
        assert (await tools.list_mcp_resources()).text.splitlines() == [
            "closed — error: The connection is closed",
            "a doc://guide — guide (text/markdown): How to",
            "a doc://logo — logo (image/png)",
            "b x://1",
            "b x://2 — two: Second",
            "c — error: No",
        ]
        assert (await tools.read_mcp_resource("a", "doc://guide")).text == "Read me"
        for name, uri in ("closed", "doc://guide"), ("a", "doc://nothing"), ("z", "doc://guide"):
            assert (await tools.read_mcp_resource(name, uri)).is_error
        server = Server("host")
        tools.register(server)
        async with connect(server) as client:
            result = await client.call_tool(READ, {"server": "a", "uri": "doc://guide"})
            assert result.text == "Read me"


async def test_a_silent_client_does_not_hold_up_the_listing(autojump_clock):
    async def stall(request, call_next):
        if request.method == "resources/list":
            await trio.sleep_forever()
        return await call_next(request)

    async with Client(Server("slow", middleware=[stall])) as slow, Client(library()) as a:
        result = await ResourceTools({"slow": slow, "a": a}).list_mcp_resources()
    assert result.text.splitlines()[0] == "slow — error: No answer within 30 s"
    assert len(result.text.splitlines()) == 3
