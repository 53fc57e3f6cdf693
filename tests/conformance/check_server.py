"""The server scenarios, against the fixture alone and mounted."""

from tests.conformance import suite
from tests.processes import mcpipe_http


def check():
    passed = True
    for fixture in ("server", "mounted"):
        with mcpipe_http("run", f"tests.conformance.{fixture}") as url:
            passed &= suite.check_server(fixture, url)
    return passed
