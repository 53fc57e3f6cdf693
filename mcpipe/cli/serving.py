"""The flags that every serving command shares, and the serving."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import click

from mcpipe.server import Server
from mcpipe.transports import stdio

F = TypeVar("F", bound=Callable[..., Any])

_FLAGS = (
    click.option("--http", is_flag=True, help="Serve Streamable HTTP at /mcp instead of stdio."),
    click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on."),
    click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535)),
)


def flags(command: F) -> F:
    """Add the flags whose values `serve` takes as keyword arguments."""
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def serve(build: Callable[[], Any], *, http: bool, host: str, port: int) -> None:
    """Serve the `Server`, or over HTTP the ASGI app, that `build` returns."""
    if not http:
        with stdio.claim():  # Before building: a module may print as it is imported.
            server = build()
            _log_to_stderr()
            server.run()
        return
    from mcpipe.transports import runner

    served = build()
    _log_to_stderr()
    runner.run(served.asgi() if isinstance(served, Server) else served, host, port)


def _log_to_stderr() -> None:
    """Does nothing if the user's module has set logging up."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
