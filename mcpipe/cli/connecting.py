"""What the commands that use a server share: from a TARGET to a connected client."""

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import trio

from mcpipe.cli import loading, terminal
from mcpipe.client.client import Client
from mcpipe.client.command import Command
from mcpipe.protocol import versions
from mcpipe.protocol.errors import McpError
from mcpipe.server import Server

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_URL = re.compile(r"(https?|wss?)://", re.IGNORECASE)
_OTHER_FRAMEWORK = re.compile(rb"^\s*(from|import)\s+(mcp|fastmcp)\b", re.MULTILINE)
_MODULE = re.compile(r"\w+(\.\w+)*")


def _headers(_: object, __: object, given: tuple[str, ...]) -> dict[str, str]:
    if not all(":" in header for header in given):
        raise click.BadParameter("write it as 'Name: value'")
    return {name.strip(): value.strip() for name, _, value in (h.partition(":") for h in given)}


header_flag = click.option(
    "--header", "-H", "headers", multiple=True, callback=_headers, help="'Name: value', for a URL."
)


def flags(command: F) -> F:
    """Add the flags whose values `use` takes as keyword arguments."""
    version = click.option("--protocol-version", type=click.Choice(versions.ALL))
    timeout = click.option("--timeout", type=float, help="Seconds to wait for each reply.")
    return header_flag(version(timeout(command)))


def classify(target: str) -> str | list[str] | None:
    """Return a URL, or the command that starts a server; None for mcpipe's own file or module."""
    if _URL.match(target):
        return target
    source, name = split(target)
    path = Path(source)
    if os.path.isfile(source) and path.suffix == ".py":
        text = path.read_bytes()
        foreign = not name and b"mcpipe" not in text and _OTHER_FRAMEWORK.search(text)
        return [sys.executable, source] if foreign else None
    if os.path.isfile(source):
        return ["node", source] if path.suffix in (".js", ".mjs", ".cjs") else [str(path.resolve())]
    if _MODULE.fullmatch(source) and (name or _is_module(source) or not shutil.which(source)):
        return None
    try:
        words = shlex.split(target)
    except ValueError as error:
        raise click.ClickException(f"Cannot read the command {target!r}: {error}") from None
    return None if len(words) < 2 and path.suffix == ".py" else words or None


def split(target: str) -> tuple[str, str]:
    source, colon, name = target.rpartition(":")
    return (source, name) if colon and name.isidentifier() else (target, "")


def _is_module(name: str) -> bool:
    top = name.partition(".")[0]
    return Path(top).is_dir() or Path(f"{top}.py").is_file() or bool(importlib.util.find_spec(top))


def resolve(target: str) -> Server | Command | str:
    found = classify(target)
    if found is None:
        with contextlib.redirect_stdout(sys.stderr):
            server: Server = loading.load(target, http=False)
        return server
    # Typed into a shell, a command expects that shell's environment.
    return found if isinstance(found, str) else Command(*found, env=dict(os.environ))


def use(
    target: Server | Command | str,
    work: Callable[[Client], Awaitable[T]],
    *,
    headers: dict[str, str],
    **options: Any,
) -> T:
    """Run `work` with a connected client. What a local server prints goes to stderr."""
    if headers and not isinstance(target, str):
        raise click.ClickException("--header works only with a URL")

    async def connected() -> T:
        asks = {"on_elicit": terminal.ask, "on_log": terminal.log, "log_level": "info"}
        async with Client(target, headers=headers or None, **asks, **options) as client:
            return await work(client)

    try:
        with contextlib.redirect_stdout(sys.stderr):
            return trio.run(connected)
    except McpError as error:
        raise click.ClickException(terminal.safe(" ".join(error.message.split()))) from None
