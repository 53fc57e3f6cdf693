"""The server scenarios through a proxy, for a backend of each era."""

import os

from tests.conformance import suite
from tests.processes import mcpipe_http

IMPOSSIBLE = {}


def check():
    passed = True
    for version in suite.REVISIONS:
        env = os.environ | {"BACKEND_VERSION": version}
        with mcpipe_http("run", "tests.conformance.proxied", env=env) as url:
            passed &= suite.check_server(f"proxy to {version}", url, IMPOSSIBLE.get(version, {}))
    return passed
