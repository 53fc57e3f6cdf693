"""The WebSocket client, against servers that misbehave. The contract suite has the rest."""

import json

import pytest
import trio
import wsproto
from wsproto.events import AcceptConnection

from mcpipe import Client, Limits, McpError
from mcpipe.errors import ConnectionFailed, ProtocolError
from tests.client.scripted import OPENING, on_the_web, reply


async def socket_url(nursery, on_call):
    """`on_call(request)` returns the ASGI event that answers anything but the opening."""

    async def app(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept", "subprotocol": scope["subprotocols"][0]})
        while text := (await receive()).get("text"):
            request = json.loads(text)
            if opening := OPENING.get(request["method"]):
                await send(saying(reply(request, opening)))
            elif "id" in request:
                await send(on_call(request))

    return (await on_the_web(nursery, app)).replace("http", "ws", 1)


def saying(message):
    return {"type": "websocket.send", "text": json.dumps(message, ensure_ascii=False)}


async def test_a_close_names_its_code_and_reason(nursery, connect):
    url = await socket_url(nursery, lambda _: {"type": "websocket.close", "code": 1008})
    async with connect(url) as client:
        with pytest.raises(ConnectionFailed, match="closed: 1008"):
            await client.list_tools()


async def test_the_limit_counts_bytes_and_spares_the_connection(nursery, connect):
    url = await socket_url(nursery, lambda r: saying(reply(r, {"a": "я" * r["params"]["n"]})))
    async with connect(url, limits=Limits(max_message_bytes=300_000)) as client:
        with pytest.raises(McpError, match="max_message_bytes"):
            await client.request("say", {"n": 200_000})
        assert await client.request("say", {"n": 100_000}) == {"a": "я" * 100_000}


async def raw_url(nursery, handshake):
    """A server that sends `handshake(request's bytes)`, and nothing more."""

    async def handle(stream):
        await stream.send_all(handshake(await stream.receive_some()))
        await trio.sleep_forever()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, handle, listeners)
    return f"ws://127.0.0.1:{listeners[0].socket.getsockname()[1]}/mcp"


async def test_a_dead_server_is_noticed(nursery):
    def accept(request):
        server = wsproto.WSConnection(wsproto.ConnectionType.SERVER)
        server.receive_data(request)
        return server.send(AcceptConnection(subprotocol="mcp"))

    with pytest.raises(ConnectionFailed, match="keep_alive"):
        async with Client(await raw_url(nursery, accept), limits=Limits(keep_alive=0.01)):
            pass


async def test_a_wrong_or_missing_handshake(nursery):
    wrong = b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
    with pytest.raises(ProtocolError, match="handshake"):
        async with Client(await raw_url(nursery, lambda _: wrong)):
            pass
    with pytest.raises(McpError, match="Connecting got no answer"):
        async with Client(await raw_url(nursery, lambda _: b""), timeout=0.05):
            pass
