"""The HTTP+SSE transport of 2024-11-05."""

import pytest

from mcpipe import Client
from mcpipe.errors import HttpStatusError
from tests.client.scripted import http_app, on_the_web


async def test_a_401_on_the_stream_is_what_is_reported(nursery):
    app = http_app(lambda method, *_: (401 if method == "GET" else 405, b""))
    with pytest.raises(HttpStatusError, match="401"):
        async with Client(await on_the_web(nursery, app)):
            pass


async def test_messages_are_not_sent_to_another_origin(nursery):
    reached = []
    other = await on_the_web(nursery, http_app(lambda *args: reached.append(args) or (202, b"")))
    stream = 200, f"event: endpoint\ndata: {other}\n\n".encode()
    events = {"content-type": "text/event-stream"}
    app = http_app(lambda method, *_: (*stream, events) if method == "GET" else (405, b""))
    with pytest.raises(HttpStatusError, match="405"):
        async with Client(await on_the_web(nursery, app), headers={"X-Key": "k"}):
            pass
    assert reached == []
