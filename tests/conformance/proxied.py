"""The conformance server in a child process, behind a proxy that speaks BACKEND_VERSION to it."""

import os
import sys

from mcpipe import Command, Proxy

server = Proxy(
    Command(sys.executable, "-m", "mcpipe", "run", "tests.conformance.server"),
    backend_version=os.environ["BACKEND_VERSION"],
    startup_wait=60,
)
