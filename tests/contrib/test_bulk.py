import subprocess
import sys

import pytest
import trio

from mcpipe import Client, Context, Identity, Proxy, Server, ToolError
from mcpipe.contrib import add_bulk_tools, call_tool_bulk, call_tools_bulk
from mcpipe.middleware import Allow, ConcurrencyLimit, Confirm, Deny, Gate, RateLimit
from tests.processes import ROOT


@pytest.fixture
def ran():
    return []


@pytest.fixture
def server(ran):
    server = Server("test")

    @server.tool
    async def note(text: str) -> str:
        ran.append(text)
        if text == "fail":
            raise ToolError("It failed")
        if text == "crash":
            raise RuntimeError("a secret")
        return text

    @server.tool
    async def ask(ctx: Context) -> str:
        return (await ctx.elicit("Which?", str)).value

    @server.tool(scopes={"admin"})
    async def whoami(ctx: Context) -> str:
        return ctx.identity.subject

    add_bulk_tools(server, max_calls=10, max_concurrency=3)
    return server


def notes(*texts):
    return [("note", {"text": text}) for text in texts]


async def on_server(client, calls, prefix="", **options):
    listed = [{"tool": tool, "arguments": arguments} for tool, arguments in calls]
    result = await client.call_tool(f"{prefix}call_tools_bulk", {"calls": listed, **options})
    assert not result.is_error, result.text
    return result.structured_content["results"]


async def on_client(client, calls, **options):
    return [each.to_wire() for each in await call_tools_bulk(client, calls, **options)]


@pytest.fixture(params=[on_server, on_client])
def bulk(request):
    return request.param


def statuses(results):
    return [each["status"] for each in results]


def texts(results):
    return [each["result"]["content"][0]["text"] for each in results]


async def test_errors_do_not_stop_the_rest(server, connect, bulk):
    async with connect(server) as client:
        results = await bulk(client, [("nothing", {}), *notes("fail", "crash", 1, "a")])
        assert await bulk(client, []) == []
    assert statuses(results) == ["error"] * 4 + ["ok"]
    assert results[0]["error"]["code"] == -32602 and "a secret" not in str(results)


async def test_stopping_at_an_error(server, connect, bulk, ran):
    async with connect(server) as client:
        results = await bulk(client, notes("a", "fail", "b"), continue_on_error=False)
    assert statuses(results) == ["ok", "error", "skipped"] and ran == ["a", "fail"]


@pytest.mark.parametrize(("bulk", "asked"), [(on_server, 99), (on_client, 3)])
async def test_concurrency_is_bounded_and_order_kept(server, connect, bulk, asked, autojump_clock):
    running, peaks = set(), []

    @server.tool
    async def nap(n: int) -> int:
        running.add(n)
        peaks.append(len(running))
        await trio.sleep(10 - n)
        running.remove(n)
        return n

    async with connect(server) as client:
        results = await bulk(client, [("nap", {"n": n}) for n in range(8)], concurrency=asked)
    assert texts(results) == list("01234567") and max(peaks) == 3


async def test_one_tool_many_times(server, connect):
    arguments = [{"text": "a"}, {"text": "b"}]
    async with connect(server) as client:
        local = await call_tool_bulk(client, "note", arguments)
        remote = await client.call_tool("call_tool_bulk", {"tool": "note", "arguments": arguments})
        many = await client.call_tool(
            "call_tool_bulk", {"tool": "note", "arguments": arguments * 6}
        )
        with pytest.raises(ValueError, match="at least 1"):
            await call_tool_bulk(client, "note", arguments, concurrency=0)
    assert (
        [r.result.text for r in local] == texts(remote.structured_content["results"]) == ["a", "b"]
    )
    assert many.is_error and "max_calls" in many.text


@pytest.mark.parametrize("wrap", [lambda server: server, Proxy])
async def test_no_bulk_inside_a_bulk(server, connect, ran, wrap):
    parent = Server("parent")
    parent.mount(wrap(server), prefix="x")
    add_bulk_tools(parent)
    inner = {"tool": "note", "arguments": [{"text": "a"}]}
    async with connect(parent) as client:
        results = await on_server(client, [("call_tool_bulk", inner), ("x_call_tool_bulk", inner)])
    assert all("inside another" in text for text in texts(results)) and ran == []


async def test_an_inner_call_needs_its_scope(server, connect):
    async with connect(server, identity=Identity("bob")) as client:
        [refused] = await on_server(client, [("whoami", {})])
    async with connect(server, identity=Identity("ada", scopes={"admin"})) as client:
        assert texts(await on_server(client, [("whoami", {})])) == ["ada"]
    assert "Insufficient scope" in refused["error"]["message"]


async def test_each_inner_call_is_charged_once_even_after_a_question(server, connect, ran):
    server.use(RateLimit(rate=0.001, burst=4))
    async with connect(server, on_elicit=lambda question: "x") as client:
        results = await on_server(client, [("ask", {}), *notes("a", "b", "c")])
    assert statuses(results) == ["ok", "ok", "ok", "error"] and ran == ["a", "b"]
    assert "Rate limit" in results[3]["error"]["message"]


async def test_each_inner_call_meets_the_gate(server, connect, ran):
    def before_call(request, tool, arguments):
        verdicts = {"denied": Deny("No"), "yes": Confirm("Sure?"), "no": Confirm("Sure?")}
        return verdicts.get(arguments.get("text"), Allow())

    server.use(Gate(before_call))
    answers = iter([True, False])
    async with connect(server, on_elicit=lambda question: {"confirm": next(answers)}) as client:
        results = await on_server(client, notes("a", "denied", "yes", "no"))
    assert statuses(results) == ["ok", "error", "ok", "error"] and ran == ["a", "yes"]


async def test_a_bulk_leaves_its_slot_to_its_calls(server, connect):
    server.use(ConcurrencyLimit(1))
    async with connect(server) as client:
        assert texts(await on_server(client, notes("a", "b"), concurrency=2)) == ["a", "b"]


async def test_a_mounted_bulk_tool_passes_the_parents_chain_and_rules(server, connect):
    seen = []

    async def record(request, call_next):
        if request.method == "tools/call":
            seen.append(request.params["name"])
        return await call_next(request)

    parent = Server("parent", middleware=[record])
    parent.mount(server, prefix="x", exclude=["ask"])
    calls = [*notes("a"), ("x_note", {"text": "b"}), ("ask", {}), ("x_ask", {})]
    async with connect(parent, on_elicit=lambda question: "x") as client:
        results = await on_server(client, calls, prefix="x_")
    assert statuses(results) == ["ok", "ok", "error", "error"]
    assert seen[:3] == ["x_call_tools_bulk", "x_note", "x_note"]


@pytest.mark.parametrize("concurrency", [1, 3])
async def test_a_question_never_runs_another_call_again(server, connect, ran, concurrency):
    answers = iter("xy")
    calls = [*notes("a"), ("ask", {}), *notes("b"), ("ask", {}), *notes("c")]
    async with connect(server, on_elicit=lambda question: next(answers)) as client:
        results = await on_server(client, calls, concurrency=concurrency)
    assert texts(results)[::2] == sorted(ran) == ["a", "b", "c"]
    assert sorted(texts(results)[1::2]) == ["x", "y"]


async def test_a_question_waits_for_a_call_that_is_running(server, connect, ran, autojump_clock):
    @server.tool
    async def slow() -> str:
        ran.append("slow")
        await trio.sleep(1)
        return "done"

    async with connect(server, on_elicit=lambda question: "x") as client:
        results = await on_server(client, [("slow", {}), ("ask", {})], concurrency=2)
    assert texts(results) == ["done", "x"] and ran == ["slow"]


async def test_cancelling_a_bulk_cancels_its_calls(server, bulk, ran):
    ended = trio.Event()

    @server.tool
    async def hang() -> None:
        try:
            scope.cancel()
            await trio.sleep_forever()
        finally:
            ended.set()

    async with Client(server) as client:
        with trio.CancelScope() as scope:
            await bulk(client, [("hang", {}), *notes("a")])
        await ended.wait()
    assert scope.cancelled_caught and ran == []


def test_the_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples/bulk.py"], text=True)
    assert output.splitlines() == [
        "Three requests: ['ok', 'error', 'skipped']",
        "One request: ['error', 'error', 'ok']",
    ]
