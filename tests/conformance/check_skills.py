"""The scenarios of the skills extension, for `mcpipe skills` and for `Client`."""

import shlex
import sys

from tests.conformance import suite
from tests.processes import mcpipe_http

COMMAND = shlex.join([sys.executable, "-m", "tests.conformance.skills_client"])
SERVER = [f"sep-2640-skills-{name}" for name in ("enumeration", "manifest", "directory")]
CLIENT = [
    f"sep-2640-client-{name}"
    for name in ("no-prefetch", "verify-digest", "verify-size", "verify-frontmatter")
]


def check():
    results = {}
    with mcpipe_http("skills", "examples/skills") as url:
        for name in SERVER:
            results |= suite.server_results(url, "--scenario", name)
    for name in CLIENT:
        results |= suite.run("client", "--command", COMMAND, "--scenario", name)
    served = suite.report("skills, server", results, SERVER)
    return suite.report("skills, client", results, CLIENT) and served
