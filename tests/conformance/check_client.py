"""The client scenarios, except those of OAuth and, which `check_skills` runs, of skills."""

import shlex
import sys

from tests.conformance import suite

COMMAND = shlex.join([sys.executable, "-m", "tests.conformance.client"])


def check():
    passed = True
    for revision in suite.REVISIONS:
        scored, unscored = suite.required(revision, "client")
        names = [name for name in scored + unscored if not name.startswith(("auth/", "sep-2640"))]
        results = {}
        for name in names:
            selection = ("--scenario", name, "--spec-version", revision)
            results |= suite.run("client", "--command", COMMAND, *selection)
        passed &= suite.report(f"client, {revision}", results, names)
    return passed
