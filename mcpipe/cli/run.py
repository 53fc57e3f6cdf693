"""`mcpipe run`."""

import functools
from typing import Any

import click

from mcpipe.cli import loading, serving


@click.command("run")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@serving.flags
def command(target: str, **flags: Any) -> None:
    """Serve a server, or its ASGI app, over stdio or HTTP."""
    serving.serve(functools.partial(loading.load, target, http=flags["http"]), **flags)
