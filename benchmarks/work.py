"""The call that is made over and over, and what one measurement of it yields."""

import contextlib
import json
import statistics
from collections.abc import Sequence
from typing import Any

import attrs
import psutil

LEGACY, MODERN = "2025-11-25", "2026-07-28"
ID = "@ID@"


class WrongReply(Exception):
    """A reply was an error, or not the expected result. It never counts as a call."""


@attrs.frozen
class Work:
    """`expect` is the text of a right result; if None, any result that is no error is right."""

    version: str = MODERN
    tool: str = "add"
    arguments: dict[str, Any] = attrs.Factory(lambda: {"a": 2, "b": 3})
    expect: str | None = "5"

    def handshake(self) -> list[bytes]:
        client = {"name": "bench", "version": "0"}
        params = {"protocolVersion": self.version, "capabilities": {}, "clientInfo": client}
        opening = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}
        opened = {"jsonrpc": "2.0", "method": "notifications/initialized"}
        return [] if self.version == MODERN else [json.dumps(m).encode() for m in (opening, opened)]

    def call(self) -> tuple[bytes, bytes]:
        """Return what stands before the request's id, and what stands after it."""
        params: dict[str, Any] = {"name": self.tool, "arguments": self.arguments}
        if self.version == MODERN:
            params["_meta"] = {
                "io.modelcontextprotocol/protocolVersion": MODERN,
                "io.modelcontextprotocol/clientCapabilities": {},
                "io.modelcontextprotocol/clientInfo": {"name": "bench", "version": "0"},
            }
        message = {"jsonrpc": "2.0", "id": ID, "method": "tools/call", "params": params}
        before, _, after = json.dumps(message, separators=(",", ":")).partition(f'"{ID}"')
        return before.encode(), after.encode()

    def check(self, reply: dict[str, Any]) -> None:
        result = reply.get("result") or {}
        right = "content" in result and not result.get("isError")
        if not right or self.expect not in (None, (result["content"] or [{}])[0].get("text")):
            raise WrongReply(f"{reply!r:.500}")


@attrs.frozen
class Sample:
    per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: float
    rss_mib: float


def percentiles(seconds: Sequence[float]) -> tuple[float, float]:
    cuts = statistics.quantiles([*seconds, *seconds], n=100, method="inclusive")
    return cuts[49] * 1000, cuts[98] * 1000


def usage(pid: int | None) -> tuple[float, float]:
    """Return the CPU seconds and resident MiB of a process and its children; NaN for None."""
    if pid is None:
        return float("nan"), float("nan")
    cpu = rss = 0.0
    root = psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu += sum(process.cpu_times()[:2])
            rss += process.memory_info().rss / 2**20
    return cpu, rss
