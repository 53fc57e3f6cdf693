"""Third-party ASGI hosts in a thread, and the runner in a process."""

import asyncio
import contextlib
import functools
import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import hypercorn.asyncio
import hypercorn.trio
import psutil
import trio
import uvicorn

from tests.conftest import MODERN
from tests.processes import MCPIPE, ORDINARY_EXIT, free_port, listening
from tests.wire import PATIENCE, message, text_of

HOSTS = ["trio", "asyncio", "uvicorn"]
SHOP = "tests.serving.shop"


def until(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened"
        time.sleep(0.01)
    return found


def _serve(app, host, sock, stop, settings):
    async def stopped(sleep):
        while not stop.is_set():
            await sleep(0.005)

    async def on_uvicorn():
        server = uvicorn.Server(
            uvicorn.Config(app, log_config=None, proxy_headers=False, **settings)
        )
        serving = asyncio.create_task(server.serve([sock]))
        await stopped(asyncio.sleep)
        server.should_exit = True
        await serving

    if host == "uvicorn":
        return asyncio.run(on_uvicorn())
    config = hypercorn.Config.from_mapping(bind=f"fd://{sock.detach()}", errorlog=None, **settings)
    module, sleep = (hypercorn.trio, trio.sleep) if host == "trio" else (hypercorn.asyncio, None)
    trigger = functools.partial(stopped, sleep or asyncio.sleep)
    serve = functools.partial(module.serve, app, config, shutdown_trigger=trigger)
    return trio.run(serve) if host == "trio" else asyncio.run(serve())


@contextlib.contextmanager
def hosted(app, host, **settings):
    """Serve an ASGI app as its host's own API would, and yield the site's URL."""
    stop = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as sock, ThreadPoolExecutor(1) as pool:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        serving = pool.submit(_serve, app, host, sock, stop, settings)
        try:
            yield url
        finally:
            stop.set()
            serving.result(PATIENCE)


def call_of(tool, **arguments):
    """The headers and body of a stateless call, with its progress asked for."""
    body = message("tools/call", {"name": tool, "arguments": arguments}, 1, MODERN)
    body["params"]["_meta"]["progressToken"] = "t"
    headers = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": tool}
    return headers, json.dumps(body).encode()


def web(**options):
    return httpx2.Client(**{"trust_env": False, "verify": False, "timeout": PATIENCE, **options})


def post(url, tool, headers=(), **arguments):
    needed, body = call_of(tool, **arguments)
    with web() as client:
        return client.post(url, content=body, headers=needed | dict(headers))


def call(url, tool, **arguments):
    return text_of(post(url, tool, **arguments).json())


class Shop:
    """A process that serves `shop.py`."""

    def __init__(self, folder, **settings):
        self.journal, self._log = folder / "journal", folder / "log"
        self.journal.touch()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.env = os.environ | {"SHOP": json.dumps({"journal": str(self.journal), **settings})}
        self.env |= ORDINARY_EXIT

    @contextlib.contextmanager
    def running(self, command, workers=1):
        with open(self._log, "w") as log:
            options = {"env": self.env, "stderr": log, "start_new_session": True}
            with listening(command, self.port, **options) as self.process:
                until(lambda: len(self.noted("up")) == workers)
                yield self

    def command(self, *flags):
        return [*MCPIPE, "run", SHOP, "--http", "--port", str(self.port), *flags]

    def run(self, host, *flags, workers=1):
        return self.running(self.command("-k", host, "--workers", str(workers), *flags), workers)

    @property
    def log(self):
        return self._log.read_text()

    def noted(self, event):
        """The process ids that were noted with an event."""
        lines = [line.split() for line in self.journal.read_text().splitlines()]
        return [int(pid) for name, pid in lines if name == event]

    def release(self):
        self.journal.with_name("released").touch()

    def assert_torn_down(self):
        assert sorted(self.noted("down")) == sorted(self.noted("up")) != []
        assert not any(map(psutil.pid_exists, self.noted("up") + self.noted("child")))
