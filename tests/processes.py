"""Real server processes on loopback, for tests and the conformance run."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
MCPIPE = [sys.executable, "-m", "mcpipe"]
#: With this in its environment, a process skips nothing as it ends. See `startup/sitecustomize.py`.
ORDINARY_EXIT = {"TEST_ORDINARY_EXIT": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def listening(command, port, **options):
    """Run `command` until the block ends, once it accepts connections on `port`."""
    with subprocess.Popen(command, **{"cwd": ROOT, **options}) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                assert process.poll() is None, f"{command} exited with {process.returncode}"
                assert time.monotonic() < deadline, f"{command} never listened"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()


@contextlib.contextmanager
def mcpipe_http(*arguments, **options):
    """Run `mcpipe ARGUMENTS --http`, and yield its endpoint's URL."""
    port = free_port()
    with listening([*MCPIPE, *arguments, "--http", "--port", str(port)], port, **options):
        yield f"http://127.0.0.1:{port}/mcp"
