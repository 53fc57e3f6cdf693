"""The default limits, just below and just above. Sizes and counts meet a process with a cap."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio
import trio.testing

from mcpipe import Client, Context, Limits, McpError, Server
from mcpipe.testing import http_client
from tests.conftest import MODERN
from tests.processes import MCPIPE, ROOT
from tests.serving.hosting import SHOP, Shop, call, call_of, until
from tests.serving.raw import Raw, request
from tests.transports import served
from tests.wire import initialize, message, open_wire, text_of

MIB = 2**20
CAP = 300 * MIB
DEFAULT = Limits()


class Pipe:
    def __init__(self, process, shop):
        self.process, self.shop = process, shop

    def send(self, sent):
        line = sent if isinstance(sent, bytes) else json.dumps(sent).encode()
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def exchange(self, sent):
        self.send(sent)
        return self.receive()

    def refusal(self, sent):
        return self.exchange(sent)["error"]["message"]


@contextlib.contextmanager
def on_stdio(folder, **settings):
    shop = Shop(folder, memory_cap=CAP, **settings)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*MCPIPE, "run", SHOP], env=shop.env, cwd=ROOT, **pipes) as process:
        pipe = Pipe(process, shop)
        pipe.exchange(initialize("2025-03-26"))
        yield pipe
    assert process.returncode == 0


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    with on_stdio(tmp_path_factory.mktemp("shop")) as pipe:
        yield pipe


def test_the_size_of_a_line(pipe):
    ping = json.dumps(message("ping", {}, 1)).encode()
    assert "result" in pipe.exchange(ping.ljust(4 * MIB))
    assert "max_message_bytes" in pipe.refusal(ping.ljust(4 * MIB + 1))
    for _ in range(CAP // MIB):
        pipe.process.stdin.write(b"x" * MIB)
    assert "max_message_bytes" in pipe.refusal(b"")


def test_the_message_that_grows_most_when_it_is_decoded(pipe):
    line = b'{"jsonrpc":"2.0","id":1,"method":"ping","params":{"a":[%b{}]}}'
    assert "result" in pipe.exchange(line % (b"{}," * (4 * MIB // 3 - 30)))


def test_nesting_and_batches(pipe):
    def nested(levels):
        return message("ping", {"a": json.loads("[" * (levels - 2) + "]" * (levels - 2))}, 1)

    assert "result" in pipe.exchange(nested(128))
    assert "max_depth" in pipe.refusal(nested(129))
    batch = [message("ping", {}, id) for id in range(101)]
    assert len(pipe.exchange(batch[:100])) == 100
    assert "max_batch" in pipe.refusal(batch)


def test_requests_in_flight(pipe):
    for id in range(257):
        pipe.send(message("tools/call", {"name": "slow"}, id))
    until(lambda: len(pipe.shop.noted("running")) >= 256)
    pipe.send(message("notifications/cancelled", {"requestId": 0}))
    until(lambda: len(pipe.shop.noted("running")) == 257)
    assert pipe.shop.journal.read_text().split()[-4::2] == ["ended", "running"]
    pipe.shop.release()
    assert {pipe.receive()["id"] for _ in range(256)} == set(range(1, 257))


@pytest.mark.slow
def test_a_flood_of_subscriptions(pipe):
    def about(name, method="resources/subscribe"):
        return message(method, {"uri": f"note://{name}"}, 1)

    assert "result" in pipe.exchange(about("a" * 3 * MIB))
    assert "max_message_bytes" in pipe.refusal(about("b" * MIB))
    pipe.exchange(about("a" * 3 * MIB, "resources/unsubscribe"))
    assert all("result" in pipe.exchange(about(f"{n:4000}")) for n in range(1000))
    assert all("max_subscriptions" in pipe.refusal(about(n)) for n in range(1000))
    assert "result" in pipe.exchange(about(f"{0:4000}"))


@pytest.mark.slow
def test_a_flood_of_rate_limit_keys(tmp_path):
    def keyed(key):
        return b'{"jsonrpc":"2.0","id":1,"method":"no/such","params":{"key":"%d%b"}}' % (key, pad)

    pad = b"x" * 200_000
    with on_stdio(tmp_path, rate_limited=True) as pipe:
        for key in range(CAP // len(pad)):
            assert pipe.exchange(keyed(key))["error"]["code"] == -32601
        assert "Rate limit" in pipe.refusal(keyed(key))


@pytest.mark.slow
def test_a_flood_of_initialize(tmp_path):
    opening = request({}, json.dumps(initialize()).encode())
    shop = Shop(tmp_path, memory_cap=CAP, limits={"caller_share": 1})
    with shop.run("uvicorn"), Raw(shop.url) as client:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(client.send, opening * 10_050 + request(*call_of("kit_echo", text="end!")))
            replies = client.read(b"end!")
        assert replies.count(b"mcp-session-id") == 10_000
        assert replies.count(b"HTTP/1.1 503") == replies.count(b"max_sessions") == 50
        assert call(shop.url, "kit_add", a=1, b=1) == "2"


async def test_a_session_runs_max_in_flight_requests_and_is_idle_only_without_any(mock_clock):
    async def status(method, id, **params):
        return (await http.post("/mcp", json=message(method, params, id))).status_code

    async def after(seconds):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(seconds)
        return await status("ping", "ping")

    idle = DEFAULT.session_idle_timeout
    async with http_client(served.build(limits=Limits(request_timeout=9 * idle)).asgi()) as http:
        opened = await http.post("/mcp", json=initialize())
        http.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        async with trio.open_nursery() as nursery:
            for id in range(256):
                if id == 255:
                    assert await after(2 * idle) == 200
                wait = {"name": "kit_wait", "arguments": {"event": "go"}}
                nursery.start_soon(lambda id=id, wait=wait: status("tools/call", id, **wait))
            assert await after(0) == 429
            assert await status("notifications/cancelled", None, requestId=0) == 202
            await status("tools/call", "fire", name="kit_fire", arguments={"event": "go"})
        assert [await after(idle - 1), await after(idle - 1), await after(idle)] == [200, 200, 404]


@pytest.mark.parametrize("late", [False, True])
async def test_reading_a_body(autojump_clock, late):
    (headers, body), sent = call_of("kit_add", a=1, b=1), []
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "path": "/mcp"}

    async def receive():
        await trio.sleep_until(DEFAULT.body_timeout + (0.1 if late else -0.1))
        return {"type": "http.request", "body": body}

    async def send(event):
        sent.append(event)

    async with (app := served.build().asgi()).lifespan():
        await app(scope | {"headers": [*pairs, (b"host", b"localhost")]}, receive, send)
    assert sent[0]["status"] == (408 if late else 200)


@pytest.mark.parametrize("limit", ["request_timeout", "drain_timeout"])
async def test_the_time_of_a_call(autojump_clock, limit):
    server, seconds = Server("timed"), getattr(DEFAULT, limit)

    @server.tool
    async def nap(seconds: float) -> str:
        await trio.sleep(seconds)
        return "rested"

    async with open_wire(server, MODERN) as wire:
        await wire.send(*(wire.call(n, "nap", seconds=seconds + n) for n in (-1, 1)))
        if limit == "drain_timeout":
            await wire.stream.send_eof()
        await trio.sleep(seconds)
        assert text_of(await wire.receive()) == "rested"
        assert limit in (await wire.receive())["error"]["message"]


async def test_rounds_of_questions():
    server = Server("curious")

    @server.tool
    async def ask(ctx: Context, times: int) -> int:
        return len([await ctx.elicit(f"Question {n}?", str) for n in range(times)])

    async with Client(server, on_elicit=lambda _: "a", limits=Limits(max_rounds=99)) as client:
        assert (await client.call_tool("ask", {"times": 16})).text == "16"
        with pytest.raises(McpError, match="max_rounds"):
            await client.call_tool("ask", {"times": 17})


async def test_the_size_of_what_a_client_receives(nursery):
    server = Server("wordy")

    @server.tool
    async def say(size: int) -> str:
        return "x" * size

    ours, theirs = trio.testing.memory_stream_pair()
    nursery.start_soon(server.serve, theirs)
    async with Client(ours) as client:
        assert len((await client.call_tool("say", {"size": 32 * MIB - 500})).text) > 31 * MIB
        with pytest.raises(McpError, match="max_message_bytes"):
            await client.call_tool("say", {"size": 32 * MIB})
