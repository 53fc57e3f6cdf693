"""Calls over HTTP on 32 connections, made by wrk."""

import contextlib
import itertools
import json
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import httpx2

from benchmarks.processes import free_port, running, wait_for_port
from benchmarks.work import MODERN, Sample, Work, WrongReply, usage
from mcpipe.protocol.headers import encode_value

CONNECTIONS = 32
_SCRIPT = Path(__file__).with_suffix(".lua")


@contextlib.contextmanager
def calls(
    command: Sequence[str], env: Mapping[str, str], work: Work
) -> Iterator[Callable[[int], Sample]]:
    """Start a server, putting a free port in place of "PORT" in its command."""
    port = free_port()
    with running([part.replace("PORT", str(port)) for part in command], env) as process:
        wait_for_port(process, port)
        yield against(f"http://127.0.0.1:{port}/mcp", work, process.pid)


def against(
    url: str, work: Work, pid: int | None, extra: Mapping[str, str] | None = None
) -> Callable[[int], Sample]:
    headers = _opened(url, work, extra or {})
    options = [part for name, value in headers.items() for part in ("-H", f"{name}: {value}")]
    call = b"1".join(work.call())  # Some servers take seconds over their first.
    expected = _mark(work, _post(url, call, headers).text)
    first_ids = itertools.count(10**7, 10**7)

    def measure(seconds: int) -> Sample:
        wrk = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "30s", "-s", _SCRIPT]
        arguments = [*work.call(), expected, str(next(first_ids))]
        cpu_before = usage(pid)[0]
        output = subprocess.check_output([*wrk, *options, url, "--", *arguments], text=True)
        cpu, rss = usage(pid)
        *numbers, example = output.partition("RESULT\t")[2].split("\t", 5)
        count, duration_us, p50_us, p99_us, failed = map(float, numbers)
        if failed or not count:
            raise WrongReply(f"{failed:.0f} of {count:.0f} calls failed: {example}")
        cpu_us = (cpu - cpu_before) / count * 1e6
        return Sample(count / duration_us * 1e6, p50_us / 1000, p99_us / 1000, cpu_us, rss)

    measure(1)
    return measure


def _mark(work: Work, reply: str) -> str:
    """Return what every right reply holds, in the spelling of the server that wrote this one."""
    if work.expect is None:
        marks = ['"content"']
    else:
        texts = [json.dumps(work.expect, ensure_ascii=escaped) for escaped in (True, False)]
        marks = [f'"text":{space}{text}' for space in ("", " ") for text in texts]
    for mark in marks:
        if mark in reply:
            return mark
    raise WrongReply(reply[:500])


def _post(url: str, message: bytes, headers: Mapping[str, str]) -> httpx2.Response:
    try:
        response = httpx2.post(url, content=message, headers=headers, trust_env=False, timeout=60)
    except httpx2.TransportError as error:
        raise WrongReply(f"{url} does not answer: {error}") from None
    if not response.is_success:
        raise WrongReply(f"{url} answered {response.status_code} {response.text[:500]}")
    return response


def _opened(url: str, work: Work, extra: Mapping[str, str]) -> dict[str, str]:
    """Shake hands if the era does, and return the headers of a call."""
    accept = "application/json, text/event-stream"
    headers = {"Content-Type": "application/json", "Accept": accept, **extra}
    for message in work.handshake():
        if session := _post(url, message, headers).headers.get("mcp-session-id"):
            headers["Mcp-Session-Id"] = session
    headers["MCP-Protocol-Version"] = work.version
    if work.version == MODERN:
        headers |= {"Mcp-Method": "tools/call", "Mcp-Name": encode_value(work.tool)}
    return headers
