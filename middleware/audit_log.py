"""An audit log in JSON Lines: one record for each tool call."""

import datetime
import json
import os

import trio

from mcpipe.middleware.on_call import CallEvent

FORMAT_VERSION = 1

_MAX_NAME_CHARS = 200


class AuditLog:
    """A callback for `OnCall`. The file is opened for each record, so it can be rotated."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)
        self._writers = trio.CapacityLimiter(1)
        self._append(b"")  # A log that cannot be written is found before the first call.

    def __repr__(self) -> str:
        return f"<audit log {self._path}>"

    async def __call__(self, event: CallEvent) -> None:
        record = {
            "version": FORMAT_VERSION,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "subject": event.identity and event.identity.subject,
            "issuer": event.identity and event.identity.issuer,
            "server": event.source,
            "tool": event.name[:_MAX_NAME_CHARS],
            "outcome": event.outcome,
            "decision": event.decision,
            "error": event.error,
            "ms": round(event.ms, 3),
            "result_bytes": event.result_bytes,
        }
        line = json.dumps(record).encode() + b"\n"
        await trio.to_thread.run_sync(
            self._append, line, limiter=self._writers, abandon_on_cancel=True
        )

    def _append(self, line: bytes) -> None:
        """One write in append mode, so the lines of several workers never mix."""
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(line)
