"""The conformance server behind a proxy: at BACKEND_URL, or else in a child process."""

import os
import sys

from mcpipe import Command, Proxy

server = Proxy(
    os.environ.get("BACKEND_URL")
    or Command(sys.executable, "-m", "mcpipe", "run", "tests.conformance.server"),
    backend_version=os.environ["BACKEND_VERSION"],
    startup_wait=60,
)


@server.use
async def poll(request, call_next):
    """A response stream belongs to one hop, so the proxy has to close its own."""
    if request.name == "test_reconnection":
        request.peer.close_stream()
    return await call_next(request)
