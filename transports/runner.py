"""Serves an ASGI app with hypercorn."""

import signal
from typing import Any

import hypercorn.trio
import trio
from hypercorn.config import Config

from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.tasks import background


def configure(host: str, port: int) -> Config:
    config = Config()
    config.bind = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}"]
    config.errorlog = logger.getChild("http")
    config.keep_alive_max_requests = 2**31  # At the limit, an HTTP/2 client's next request fails.
    return config


async def serve(
    app: Any, host: str, port: int, *, task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED
) -> None:
    """Serve until cancelled. `task_status` gets the endpoint's URL."""
    async with background() as nursery:
        binds = await nursery.start(hypercorn.trio.serve, app, configure(host, port))
        task_status.started(binds[0] + (getattr(app, "path", None) or "/mcp"))
        await trio.sleep_forever()


def run(app: Any, host: str, port: int) -> None:
    async def until_signalled() -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            await anext(signals)

    async def main() -> None:
        await hypercorn.trio.serve(app, configure(host, port), shutdown_trigger=until_signalled)

    trio.run(main)
