"""Servers that say exactly what a test tells them to, right or wrong."""

import contextlib
import functools
import json

import hypercorn.trio
import trio
import trio.testing

from tests.conftest import LEGACY, MODERN

OPENING = {
    "initialize": {"protocolVersion": LEGACY, "capabilities": {}, "serverInfo": {"name": "s"}},
    "server/discover": {"supportedVersions": [MODERN], "capabilities": {}},
}


def reply(request, result):
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


def refusal(request, code, message):
    return {"jsonrpc": "2.0", "id": request.get("id"), "error": {"code": code, "message": message}}


def encoded(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode()


def on_a_stream(nursery, script, heard=None):
    """Return a stream to a server. `script` maps a method to its result, or to a function of the
    request that returns the messages to send. Other methods get no answer.
    """
    ours, theirs = trio.testing.memory_stream_pair()

    async def serve():
        rest = b""
        with contextlib.suppress(trio.BrokenResourceError):
            async for chunk in theirs:
                *lines, rest = (rest + chunk).split(b"\n")
                for message in map(json.loads, lines):
                    if heard is not None:
                        heard.append(message)
                    for each in answers(OPENING | script, message):
                        await theirs.send_all(encoded(each) + b"\n")

    nursery.start_soon(serve)
    return ours


def answers(script, message):
    line = script.get(message.get("method"))
    return [] if line is None else line(message) if callable(line) else [reply(message, line)]


async def on_the_web(nursery, app):
    """Serve an ASGI app that knows nothing of lifespans, and return its URL."""

    async def with_lifespan(scope, receive, send):
        if scope["type"] != "lifespan":
            await app(scope, receive, send)
            return
        for _ in ("startup", "shutdown"):
            await send({"type": (await receive())["type"] + ".complete"})

    config = hypercorn.Config.from_mapping(bind=["127.0.0.1:0"], errorlog=None)
    [origin] = await nursery.start(hypercorn.trio.serve, with_lifespan, config)
    return origin + "/mcp"


def http_app(respond):
    """`respond(method, headers, message)` returns a status, a body, and optionally headers."""

    async def app(scope, receive, send):
        body, event = b"", {"more_body": True}
        while event.get("more_body"):
            event = await receive()
            body += event.get("body", b"")
        sent = {name.decode(): value.decode() for name, value in scope["headers"]}
        sent[":path"], sent[":port"] = scope["path"], scope["client"][1]
        status, answer, *more = respond(scope["method"], sent, json.loads(body or "{}"))
        headers = {"content-type": "application/json", **(more[0] if more else {})}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": pairs})
        await send({"type": "http.response.body", "body": encoded(answer)})

    return app


async def served(nursery, server, **options):
    return await nursery.start(functools.partial(server.serve_http, **{"port": 0, **options}))
