import pytest
import trio

from mcpipe import Answer, Context, Identity, Server
from mcpipe.auth import BearerAuth, StaticTokens
from mcpipe.errors import HttpStatusError
from mcpipe.middleware import Gate, Retry, confirm_destructive
from mcpipe.testing import ScriptedHandler, http_client, tool_request


@pytest.fixture
def server():
    server = Server("shop")
    server.stopped = trio.Event()

    @server.tool
    async def order(ctx: Context) -> str:
        item = await ctx.elicit("What?", str)
        if not item.accepted:
            return "nothing"
        slogan = await ctx.sample("A slogan")
        await ctx.progress(1, total=2)
        await ctx.log("info", "packing")
        return f"{item.value} for {ctx.identity}: {slogan.text}"

    @server.tool
    async def crash():
        raise KeyError("the real cause")

    @server.tool
    async def hang(ctx: Context):
        try:
            await ctx.progress(0)
            await trio.sleep_forever()
        finally:
            server.stopped.set()

    return server


@pytest.fixture
def app(server):
    return server.asgi(auth=BearerAuth(StaticTokens({"t": Identity("ada")})))


@pytest.mark.parametrize("over_http", [False, True])
async def test_answers_are_given_and_everything_is_recorded(mcp_client, server, app, over_http):
    who = {"headers": {"Authorization": "Bearer t"}} if over_http else {"identity": Identity("ada")}
    async with mcp_client(app if over_http else server, answers=["tea", "Hot!"], **who) as client:
        assert (await client.call_tool("order")).text == "tea for ada: Hot!"
        assert client.questions[0].message == "What?"
        assert len(client.questions) == 2
        assert [(each.progress, each.total) for each in client.progress] == [(1, 2)]
        assert [each.data for each in client.logs] == ["packing"]
        client.answers.append(Answer("cancel"))
        assert (await client.call_tool("order")).text == "nothing"
        async with client.listen(tools=True) as changes:
            server.remove_tool("crash")
            await anext(changes)
        assert [each.method for each in client.notifications] == [
            "notifications/tools/list_changed"
        ]


async def test_a_question_past_the_script_fails_the_test(mcp_client, server):
    with pytest.raises(AssertionError, match=r"No answer is left for .*What\?"):
        async with mcp_client(server) as client:
            await client.call_tool("order")


async def test_a_failure_carries_the_handlers_traceback(mcp_client, server):
    with pytest.raises(AssertionError) as failure:
        async with mcp_client(server) as client:
            assert not (await client.call_tool("crash")).is_error
    assert 'raise KeyError("the real cause")' in failure.value.__notes__[0]
    assert [type(error) for error in client.exceptions] == [KeyError]


async def test_the_app_refuses_a_caller_without_a_token(mcp_client, app):
    with pytest.raises(HttpStatusError, match="401"):
        async with mcp_client(app):
            pass
    async with http_client(app) as http:
        assert (await http.post("/mcp", json={})).headers["www-authenticate"] == "Bearer"


async def test_giving_up_reaches_the_handler_through_the_app(mcp_client, server):
    async with mcp_client(server.asgi()) as client:
        with trio.CancelScope() as scope:
            await client.call_tool("hang", on_progress=lambda _: scope.cancel())
        with trio.fail_after(30):
            await server.stopped.wait()


@pytest.mark.parametrize(("read_only", "tries"), [(True, 2), (False, 1)])
async def test_a_middleware_runs_alone(read_only, tries):
    call_next = ScriptedHandler(OSError(), "found")
    request = tool_request("find", {"q": 1}, read_only=read_only)
    try:
        assert (await Retry(delay=0)(request, call_next))["content"][0]["text"] == "found"
    except OSError:
        assert not read_only
    assert [each.arguments for each in call_next.requests] == [{"q": 1}] * tries


async def test_a_gate_alone_sees_the_tools_hints():
    call_next = ScriptedHandler()
    await Gate(confirm_destructive)(tool_request("look", read_only=True), call_next)
    with pytest.raises(Exception, match="elicitation"):
        await Gate(confirm_destructive)(tool_request("drop"), call_next)
    assert [each.name for each in call_next.requests] == ["look"]
