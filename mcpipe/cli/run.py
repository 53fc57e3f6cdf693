"""`mcpipe run`."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

import click
import trio

from mcpipe.cli import loading, logs, serving


@click.command("run")
@click.argument("target", metavar="FILE_OR_MODULE[:NAME]")
@click.option("--reload", is_flag=True, help="Start again when a Python file beside it changes.")
@serving.flags
def command(target: str, reload: bool, **flags: Any) -> None:
    """Serve a server, or its ASGI app, over stdio or HTTP."""
    if not reload:
        serving.serve(functools.partial(loading.load, target, http=flags["http"]), **flags)
        return
    from mcpipe.cli import reloading

    source = Path(loading.split(target)[0])
    if source.suffix == ".py" and not source.is_file():
        raise click.ClickException(f"There is no file {source}")
    folder = source.resolve().parent if source.is_file() else Path.cwd()
    arguments = [word for word in sys.argv[1:] if word != "--reload"]
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # A cache misses an edit within the same second.
    if flags["http"]:
        logs.to_stderr(flags["log_level"], as_json=flags["log_json"])
        trio.run(reloading.restart_on_changes, arguments, folder)
    else:
        serving.serve(functools.partial(reloading.front, source.stem, arguments, folder), **flags)
