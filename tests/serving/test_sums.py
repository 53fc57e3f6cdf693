"""What many connections and messages add up to, against a process for each ASGI server."""

import contextlib
import json
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from wsproto import events
from wsproto.extensions import PerMessageDeflate

from tests.conftest import MODERN
from tests.processes import MCPIPE, ROOT
from tests.serving.hosting import SHOP, Shop, call_of, hosted, post, until, web
from tests.serving.raw import Raw, WebSocket, request
from tests.transports import served
from tests.wire import initialize, message, text_of

pytestmark = pytest.mark.slow

MIB = 2**20
CAP = 600 * MIB
BOB = {"user": "bob"}


def heavy_call(id, tool="slow", **arguments):
    """4 MB of text, which takes about 100 MB once it is parsed."""
    call = message("tools/call", {"name": tool, "arguments": arguments}, id, MODERN)
    call["params"]["_meta"]["padding"] = "PADDING"
    return json.dumps(call).replace('"PADDING"', "[" + "{}," * 1_330_000 + "{}]")


def assert_serves_another(shop):
    assert text_of(post(shop.url, "kit_echo", BOB, text="x" * MIB).json()) == "x" * MIB
    assert "MemoryError" not in shop.log


@pytest.fixture
def stack():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with contextlib.ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_twelve_heavy_calls_on_a_websocket(tmp_path, host):
    with Shop(tmp_path, memory_cap=CAP, users=True).run(host) as shop:
        with WebSocket(shop.url, extensions=[PerMessageDeflate()], user="eve") as socket:
            assert socket.opening.extensions == []
            for id in range(12):
                socket.emit(events.TextMessage(heavy_call(id)))
            refusals = [socket.receive()["error"]["message"] for _ in range(11)]
            assert all("max_in_flight_bytes" in refusal for refusal in refusals)
            assert len(shop.noted("running")) == 1
            assert_serves_another(shop)
            shop.release()
            assert text_of(socket.receive()) == "finished"
            socket.emit(events.TextMessage(heavy_call(12)))
            assert text_of(socket.receive()) == "finished"


def test_where_the_asgi_server_compresses_calls_count_at_their_inflated_size():
    with hosted(served.build().asgi(), "uvicorn", ws="wsproto") as site:
        with WebSocket(f"{site}/mcp", extensions=[PerMessageDeflate()]) as socket:
            assert socket.opening.extensions != []
            for id in range(2):
                socket.emit(events.TextMessage(heavy_call(id, "kit_wait", event="never")))
            assert "max_in_flight_bytes" in socket.receive()["error"]["message"]


def test_twelve_heavy_posts(tmp_path, host, stack):
    headers = call_of("slow")[0] | {"user": "eve"}
    with Shop(tmp_path, memory_cap=CAP, users=True).run(host) as shop:
        first = stack.enter_context(Raw(shop.url))
        first.send(request(headers, heavy_call(0).encode()))
        until(lambda: shop.noted("running"))
        for id in range(11):
            with Raw(shop.url) as client:
                client.send(request(headers, heavy_call(id).encode()))
                client.read(b"max_in_flight_bytes")
        assert_serves_another(shop)
        shop.release()
        first.read(b"finished")


def test_twelve_heavy_calls_on_stdio(tmp_path):
    shop = Shop(tmp_path, memory_cap=CAP)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*MCPIPE, "run", SHOP], env=shop.env, cwd=ROOT, **pipes) as process:
        process.stdin.write("".join(heavy_call(id) + "\n" for id in range(12)).encode())
        process.stdin.flush()
        assert all(b"max_in_flight_bytes" in process.stdout.readline() for _ in range(11))
        shop.release()
        assert b"finished" in process.stdout.readline()
    assert process.returncode == 0


def test_unfinished_bodies_and_messages_count_too(tmp_path, host, stack):
    shop = Shop(tmp_path, users=True, limits={"max_in_flight_bytes": 32 * MIB})
    headers = call_of("slow")[0] | {"user": "eve", "content-length": 4 * MIB}
    with shop.run(host), ThreadPoolExecutor(10) as pool:
        clients = [stack.enter_context(Raw(shop.url)) for _ in range(10)]
        for client in clients:
            client.send(request(headers, b" " * 3 * MIB))
        refusals = [pool.submit(client.read, b"max_in_flight_bytes") for client in clients]
        until(lambda: any(each.done() and each.result() for each in refusals))
        with WebSocket(shop.url, user="eve") as socket:
            with contextlib.suppress(ConnectionError):
                socket.emit(events.TextMessage("x" * 15 * MIB, message_finished=False))
            closing = socket.receive()
            assert closing.code == 1013 and "max_in_flight_bytes" in closing.reason
        assert text_of(post(shop.url, "kit_echo", BOB, text="x" * 9999).json()) == "x" * 9999
        for client in clients:
            client.sock.shutdown(2)


def test_replies_that_nobody_reads(tmp_path, host, stack):
    headers, body = call_of("large")
    with Shop(tmp_path, memory_cap=CAP, users=True, limits={"max_in_flight_bytes": 100 * MIB}).run(
        host
    ) as shop:
        starts = []
        for _ in range(40):
            client = stack.enter_context(Raw(shop.url))
            client.send(request(headers | {"user": "eve"}, body))
            starts.append(client.read(b'"jsonrpc"'))
        assert b"xxx" in starts[0]
        assert sum(b"reply is dropped" in start for start in starts) == 36
        assert_serves_another(shop)
        stack.close()
        until(lambda: "result" in post(shop.url, "large", {"user": "eve"}).json())


def test_a_websocket_that_asks_for_listings_and_never_reads(tmp_path, host):
    limits = {"max_connection_bytes": 32 * MIB}
    with Shop(tmp_path, memory_cap=CAP, users=True, wordy_tools=100, limits=limits).run(
        host
    ) as shop:
        with WebSocket(shop.url, user="eve") as socket:
            for id in range(100):
                socket.emit(events.TextMessage(json.dumps(message("tools/list", {}, id, MODERN))))
            socket.call("slow")
            assert_serves_another(shop)
            assert shop.noted("running") == []
            assert all(len(socket.receive()["result"]["tools"]) > 100 for _ in range(6))


def test_a_batch_of_a_hundred_listings(tmp_path, host):
    with Shop(tmp_path, memory_cap=400 * MIB, wordy_tools=100).run(host) as shop, web() as http:
        opened = http.post(shop.url, json=initialize("2025-03-26"))
        http.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        batch = [*(message("tools/list", {}, id) for id in range(99)), message("ping", {}, 99)]
        replies = http.post(shop.url, json=batch).json()
    assert [reply["id"] for reply in replies] == list(range(100))
    assert sum("result" in reply for reply in replies) == 3 and "result" in replies[-1]
    assert all("max_batch_bytes" in each["error"]["message"] for each in replies if "error" in each)


@pytest.mark.parametrize("said", [b"", request({}, line="GET /healthz")], ids=["silent", "probe"])
def test_more_idle_connections_than_descriptors(tmp_path, host, said, stack):
    with Shop(tmp_path, descriptors=1024).run(host) as shop:
        established, waiting = (stack.enter_context(Raw(shop.url)) for _ in range(2))
        established.call("kit_echo", text="before")
        established.read(b"before")
        waiting.call("slow")
        until(lambda: shop.noted("running"))
        idle = []
        for _ in range(1100):
            idle.append(stack.enter_context(Raw(shop.url)))
            idle[-1].send(said)
        assert text_of(post(shop.url, "kit_echo", text="new").json()) == "new"
        established.call("kit_echo", text="after")
        established.read(b"after")
        idle[0].read()
        assert psutil.Process(shop.process.pid).num_fds() < 900
        shop.release()
        waiting.read(b"finished")  # Its handler has opened a file.
        [line] = shop.log.splitlines()[1:]
        assert "max_connections" in line
        stack.close()


def test_one_caller_cannot_keep_every_connection_busy(tmp_path, host, stack):
    headers, body = call_of("slow")
    with Shop(tmp_path, users=True, limits={"max_connections": 30}).run(host) as shop:
        for count in range(1, 28):
            stack.enter_context(Raw(shop.url)).send(request(headers | {"user": "eve"}, body))
            until(lambda count=count: len(shop.noted("running")) == count)
        for _ in range(10):
            client = stack.enter_context(Raw(shop.url))
            client.send(request(headers | {"user": "eve"}, body))
            assert b" 429 " in client.read(b"caller_share of max_connections")
        assert_serves_another(shop)
        shop.release()


def test_a_connection_that_sends_nothing_or_a_slow_head_is_closed(tmp_path, host, stack):
    with Shop(tmp_path, limits={"head_timeout": 1}).run(host) as shop:
        busy, kept = (stack.enter_context(Raw(shop.url)) for _ in range(2))
        busy.call("slow")
        kept.call("kit_echo", text="before")
        kept.read(b"before")
        silent, slow, http2 = (stack.enter_context(Raw(shop.url)) for _ in range(3))
        slow.send(b"POST /mcp HTTP/1.1\r\nhost: loc")
        http2.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert silent.read() == slow.read() == b""
        http2.read()
        kept.call("kit_echo", text="after")
        kept.read(b"after")
        shop.release()
        busy.read(b"finished")


def test_a_head_without_end_is_not_kept(tmp_path, host):
    with Shop(tmp_path, memory_cap=CAP).run(host) as shop, Raw(shop.url) as client:
        client.send(b"POST /mcp HTTP/1.1\r\n")
        with pytest.raises(ConnectionError):
            for _ in range(100):
                client.send(b"x-more: %b\r\n" % (b"x" * MIB))
