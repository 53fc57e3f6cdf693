"""A client that is only bytes, for tests that must see or break the wire."""

import contextlib
import itertools
import json

import trio
import trio.testing

from tests.conftest import LEGACY, MODERN

REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", LEGACY, MODERN]
PATIENCE = 60


def message(method, params=None, id=None, version=LEGACY):
    """A request in the form of `version`, or without an id a notification."""
    params = dict(params or {})
    if version >= MODERN:
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    body = {"jsonrpc": "2.0", "method": method, "params": params}
    return body if id is None else {"jsonrpc": "2.0", "id": id, **body}


def initialize(version=LEGACY, capabilities=None):
    params = {"protocolVersion": version, "capabilities": capabilities or {}}
    return message("initialize", {**params, "clientInfo": {"name": "wire", "version": "1"}}, 0)


def text_of(reply):
    return reply["result"]["content"][0]["text"]


class Wire:
    def __init__(self, stream, version):
        self.stream = stream
        self.version = version
        self._ids = itertools.count(1000)
        self._buffer = b""

    async def send(self, *messages):
        lines = [m if isinstance(m, bytes) else json.dumps(m).encode() for m in messages]
        await self.stream.send_all(b"\n".join([*lines, b""]))

    async def receive(self):
        with trio.fail_after(PATIENCE):
            while b"\n" not in self._buffer:
                chunk = await self.stream.receive_some()
                assert chunk, "The server hung up"
                self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\n")
        return json.loads(line)

    def call(self, id, tool, **arguments):
        return message("tools/call", {"name": tool, "arguments": arguments}, id, self.version)

    async def exchange(self, sent):
        await self.send(sent)
        return await self.receive()

    async def request(self, method, params=None):
        id = next(self._ids)
        reply = await self.exchange(message(method, params, id, self.version))
        assert reply["id"] == id
        return reply


@contextlib.asynccontextmanager
async def open_wire(server, version=LEGACY, *, handshake=True, capabilities=None):
    ours, theirs = trio.testing.memory_stream_pair()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(server.serve, theirs)
        wire = Wire(ours, version)
        if handshake and version < MODERN:
            opened = await wire.exchange(initialize(version, capabilities))
            assert opened["result"]["protocolVersion"] == version
            await wire.send(message("notifications/initialized"))
        yield wire
        nursery.cancel_scope.cancel()
