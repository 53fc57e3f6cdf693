"""`make bench`: runs each contender in turn, round after round, and reports the medians."""

import contextlib
import importlib.metadata
import ipaddress
import json
import os
import platform
import shlex
import shutil
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import msgspec

from benchmarks import http_load, overheads, report, stdio_load
from benchmarks.cases import GUARDED, OURS, Case, cases
from benchmarks.work import LEGACY, MODERN, Work, WrongReply

_PACKAGES = ("mcpipe", "mcp", "fastmcp", "trio", "hypercorn", "uvicorn", "uvloop", "httptools")
_SELF = "mcpipe against itself"


@click.command()
@click.option("--rounds", default=9, show_default=True, type=click.IntRange(1, 100))
@click.option("--seconds", default=1, show_default=True, type=click.IntRange(1, 60))
@click.option("--only", default="", help="Run only the work whose title holds this text.")
@click.option("--no-peers", is_flag=True, help="Measure mcpipe alone.")
@click.option("--output", default="results", type=Path, help="Folder for the JSON and the chart.")
@click.option("--url", help="Measure your own server on loopback instead.")
@click.option("--header", multiple=True, help="NAME: VALUE, to send with --url.")
@click.option("--command", help="Measure your own stdio server instead.")
@click.option("--tool", default="add", help="The tool to call on your server.")
@click.option("--arguments", default='{"a": 2, "b": 3}', type=json.loads, help="As JSON.")
@click.option("--expect", help="The text of a right result. By default, any but an error.")
@click.option("--legacy", is_flag=True, help="Speak to your server with initialize.")
def main(rounds: int, seconds: int, only: str, no_peers: bool, output: Path, **own: Any) -> None:
    """Benchmark mcpipe beside its peers. Nothing else should run meanwhile."""
    yours = _own_cases(**own)
    chosen = yours or [case for case in cases() if only.lower() in case.title.lower()]
    if not chosen and only.lower() not in _SELF:
        raise click.ClickException(f"No row has {only!r} in its title")
    if any("HTTP" in case.title for case in chosen) and not shutil.which("wrk"):
        raise click.ClickException("The HTTP rows need wrk on PATH")
    rows = []
    print(report.HEAD)
    for case in chosen:
        names = [name for name in case.contenders if not no_peers or name in (OURS, GUARDED)]
        try:
            rows += (found := _run(case, names, rounds, seconds))
        except (WrongReply, OSError) as error:
            notes = "\n".join(getattr(error, "__notes__", ()))
            raise click.ClickException(f"{case.title}: {error}\n{notes}".strip()) from None
        print(report.table(found), flush=True)
    itself = {} if yours or only.lower() not in _SELF else overheads.measure(rounds)
    if itself:
        print(
            f"\n| {_SELF} | |\n|---|--:|", *(f"| {k} | {v} |" for k, v in itself.items()), sep="\n"
        )
    setting = _setting() | {"rounds": rounds, "seconds": seconds}
    print("\n" + ", ".join(f"{key} {value}" for key, value in setting.items()))
    output.mkdir(parents=True, exist_ok=True)
    results = msgspec.json.encode({"setting": setting, "rows": rows, "itself": itself})
    (output / "performance.json").write_bytes(msgspec.json.format(results))
    (output / "performance.svg").write_text(report.chart(rows), encoding="utf-8")


def _run(case: Case, names: list[str], rounds: int, seconds: int) -> list[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        ready = {name: stack.enter_context(case.contenders[name]()) for name in names}
        taken = [{name: measure(seconds) for name, measure in ready.items()} for _ in range(rounds)]
    samples = {name: [each[name] for each in taken] for name in names}
    return report.summarize(case.title, samples, case.baseline)


def _own_cases(
    url: str | None, header: tuple[str, ...], command: str | None, legacy: bool, **call: Any
) -> list[Case]:
    work, found = Work(LEGACY if legacy else MODERN, **call), []
    if url:
        if not _is_loopback(urlsplit(url).hostname or ""):
            raise click.ClickException("--url must be on loopback: this sends all the load it can")
        headers = {name: value.strip() for name, _, value in (h.partition(":") for h in header)}
        opened = lambda: contextlib.nullcontext(http_load.against(url, work, None, headers))  # noqa: E731
        found.append(Case("HTTP", {"yours": opened}))
    for in_flight in (32, 1) if command else ():
        opened = partial(stdio_load.calls, shlex.split(command), {}, work, in_flight, Path.cwd())
        found.append(Case(f"stdio, {in_flight} in flight", {"yours": opened}))
    return found


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _setting() -> dict[str, Any]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions()}
    machine = f"{platform.system()} {platform.machine()} with {os.cpu_count()} cores"
    found = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"machine": machine, "Python": platform.python_version(), **found}


main()
