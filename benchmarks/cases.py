"""What is compared with what."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import attrs

from benchmarks import http_load, memory_load, stdio_load
from benchmarks.processes import ROOT
from benchmarks.work import LEGACY, MODERN, Work

OURS, GUARDED, SDK, FASTMCP = "mcpipe", "mcpipe + 6 middleware", "Python SDK", "FastMCP"

_PYTHON = [sys.executable, "-m"]
_QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_LEVEL": "WARNING"}
_FRAMEWORKS = {
    OURS: ("ours", {}),
    GUARDED: ("ours", {"BENCH_MIDDLEWARE": "1"}),
    SDK: ("official", {}),
    FASTMCP: ("fast", _QUIET),
}
_ERAS = {MODERN: "modern", LEGACY: "legacy"}


@attrs.frozen
class Case:
    """Each contender opens a context that yields its function of seconds to a `Sample`."""

    title: str
    contenders: dict[str, Callable[[], Any]]
    baseline: str = SDK


def _script(module: str) -> list[str]:
    return [*_PYTHON, f"benchmarks.servers.{module}"]


def _uvicorn(module: str) -> list[str]:
    fast = ["--http", "httptools", "--loop", "uvloop", "--no-access-log", "--log-level", "warning"]
    return [*_PYTHON, "uvicorn", f"benchmarks.servers.{module}:app", "--port", "PORT", *fast]


def _hypercorn(module: str, worker: str) -> list[str]:
    options = ["--worker-class", worker, "--workers", "0", "--bind", "127.0.0.1:PORT"]
    config = ["--config", str(Path(__file__).with_name("hypercorn.toml"))]
    return [*_PYTHON, "hypercorn", f"benchmarks.servers.{module}:app", *options, *config]


def _each(open_one: Callable[..., Any], command: Any, *args: Any, skip: str = "") -> dict[str, Any]:
    return {
        name: partial(open_one, command(module), env, *args)
        for name, (module, env) in _FRAMEWORKS.items()
        if name != skip
    }


def _http(command: list[str], work: Work) -> Any:
    return partial(http_load.calls, command, {}, work)


@contextlib.contextmanager
def _gateway(in_flight: int) -> Iterator[Any]:
    python, *args = _script("ours")
    backend = {"command": python, "args": args, "cwd": str(ROOT)}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mcp.json")
        config.write_text(json.dumps({"mcpServers": {"b": backend}}))
        command = [*_PYTHON, "mcpipe", "gateway", str(config)]
        with stdio_load.calls(command, {}, Work(tool="b_add"), in_flight) as measure:
            yield measure


def cases() -> Iterator[Case]:
    for version, era in _ERAS.items():
        for in_flight, how in ((32, "32 in flight"), (1, "one at a time")):
            yield Case(
                f"stdio, {how}, {era}", _each(stdio_load.calls, _script, Work(version), in_flight)
            )
    for version, era in _ERAS.items():
        yield Case(f"In memory, {era}", _each(memory_load.calls, str, Work(version)))
    for version, era in _ERAS.items():
        work = Work(version)
        others = {
            "TypeScript SDK": _http(["node", ".node/bench/typescript.mjs", "PORT"], work),
            "Empty app": _http(_uvicorn("empty"), work),
        }
        yield Case(f"HTTP on uvicorn, {era}", _each(http_load.calls, _uvicorn, work) | others)
    run = [*_PYTHON, "mcpipe", "run", "benchmarks.servers.ours", "--http", "--port", "PORT"]
    yield Case(
        "HTTP by mcpipe run (SDK on uvicorn)",
        {
            OURS: _http(run, Work()),
            SDK: _http(_uvicorn("official"), Work()),
            "Empty app": _http(_hypercorn("empty", "asyncio"), Work()),
        },
    )
    on_trio = {OURS: "ours", SDK: "official", "Empty app": "empty"}
    yield Case(
        "HTTP on hypercorn's trio worker",
        {name: _http(_hypercorn(module, "trio"), Work()) for name, module in on_trio.items()},
    )
    yield Case(
        "Start to first stdio reply", _each(stdio_load.starts, _script, Work(), skip=GUARDED)
    )
    proxy = [*_script("fast_proxy"), *_script("ours")]
    for in_flight, how in ((32, "32 in flight"), (1, "one at a time")):
        theirs = partial(stdio_load.calls, proxy, _QUIET, Work(), in_flight)
        contenders = {OURS: partial(_gateway, in_flight), FASTMCP: theirs}
        yield Case(f"Gateway to a stdio backend, {how}", contenders, baseline=FASTMCP)
