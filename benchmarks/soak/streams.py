"""What an open stream costs the server."""

import contextlib
import resource
from collections.abc import AsyncIterator

import trio

from benchmarks.soak.load import PATIENCE, Lab
from benchmarks.soak.wires import LEGACY, MODERN, Caller, Http, Json, Miss, WebSocket

_MAX_KIB = 100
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
            async with contextlib.AsyncExitStack() as stack:

                async def connect(caller: Caller, stack=stack) -> Caller:
                    stack.push_async_callback(caller.wire.aclose)
                    await caller.open()
                    return caller

                streams = [await _listen(await connect(Caller(wire(server.port), version)))]
                before = server.memory
                for _ in range(count):
                    streams.append(await _listen(await connect(Caller(wire(server.port), version))))
                announcer = await connect(Caller(Http(server.port), MODERN))
                await announcer.request("tools/call", {"name": "announce"})
                for stream in streams:
                    await _expect(stream, "notifications/tools/list_changed")
                    await stream.aclose()
                each = (server.memory - before) / count / 1024
            print(f"{count:,} {name}: {each:.1f} KiB each, and all heard of a change")
            if each >= _MAX_KIB:
                raise Miss(f"That is not under {_MAX_KIB} KiB")


async def _listen(caller: Caller) -> AsyncIterator[Json]:
    stream = caller.wire.messages()
    if caller.version == MODERN:
        await caller.send("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        await _expect(stream, "notifications/subscriptions/acknowledged")
    elif isinstance(caller.wire, Http):
        await caller.wire.send(None, "GET")
    return stream


async def _expect(stream: AsyncIterator[Json], method: str) -> None:
    if (message := await anext(stream, {})).get("method") != method:
        raise Miss(f"Expected {method}, and got {message or 'the end of the stream'}")
