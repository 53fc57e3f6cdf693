"""What an open stream costs the server."""

import contextlib
import resource
from collections.abc import AsyncIterator

import trio

from benchmarks.soak.load import PATIENCE, Lab, Process
from benchmarks.soak.wires import LEGACY, MODERN, Caller, Http, Json, Miss, WebSocket

_MAX_KIB = 100
_AT_ONCE = 20
_KINDS = {
    "modern listen streams": (Http, MODERN),
    "legacy sessions with a GET stream": (Http, LEGACY),
    "WebSockets": (WebSocket, LEGACY),
}


async def run(worker_class: str, count: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, count + 1000), most))
    for name, (wire, version) in _KINDS.items():
        with Lab(worker_class) as lab, trio.fail_after(10 * PATIENCE):
            server = lab.serve()
            await _hold(server, wire, version, _AT_ONCE)  # To warm up.
            before = server.memory
            each = (await _hold(server, wire, version, count) - before) / count / 1024
            print(f"{count:,} {name}: {each:.1f} KiB each, and all heard of a change")
            if each >= _MAX_KIB:
                raise Miss(f"That is not under {_MAX_KIB} KiB")


async def _hold(server: Process, wire: type[Http | WebSocket], version: str, count: int) -> int:
    """Open streams, and send a change down each. Return the server's memory while all are open."""
    opening, opened = trio.Semaphore(_AT_ONCE), trio.Semaphore(0)

    async def listen(caller: Caller) -> None:
        async with (
            contextlib.aclosing(caller.wire),
            contextlib.aclosing(caller.wire.messages()) as stream,
        ):
            async with opening:
                await caller.open()
                if version == MODERN:
                    wanted = {"notifications": {"toolsListChanged": True}}
                    await caller.send("subscriptions/listen", wanted)
                    await _expect(stream, "notifications/subscriptions/acknowledged")
                elif wire is Http:
                    await caller.wire.send(None, "GET")
            opened.release()
            await _expect(stream, "notifications/tools/list_changed")

    async with trio.open_nursery() as nursery, contextlib.aclosing(Http(server.port)) as http:
        for _ in range(count):
            nursery.start_soon(listen, Caller(wire(server.port), version))
        for _ in range(count):
            await opened.acquire()
        memory = server.memory
        await Caller(http, MODERN).request("tools/call", {"name": "announce"})
    return memory


async def _expect(stream: AsyncIterator[Json], method: str) -> None:
    if (message := await anext(stream, {})).get("method") != method:
        raise Miss(f"Expected {method}, and got {message or 'the end of the stream'}")
