"""`mcpipe gateway`."""

import functools
from typing import Any

import click

from mcpipe.cli import serving
from mcpipe.gateway import ConfigError, Gateway


@click.command("gateway")
@click.argument("config")
@serving.flags
def command(config: str, **flags: Any) -> None:
    """Serve all the MCP servers of a config file as one, over stdio or HTTP."""
    try:
        serving.serve(functools.partial(Gateway, config), **flags)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
