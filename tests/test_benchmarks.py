"""The benchmark's checks of a user's own server. No timing is judged."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.processes import ROOT, mcpipe_http

ECHO = """
from mcpipe import Server

server = Server("echo")

@server.tool
async def echo(text: str) -> str:
    return text
"""

pytestmark = pytest.mark.skipif(
    not shutil.which("wrk") and not os.getenv("MCPIPE_STRICT"), reason="needs wrk"
)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    source = tmp_path_factory.mktemp("bench") / "echo.py"
    source.write_text(ECHO)
    with mcpipe_http("run", source) as url:
        yield url


@pytest.fixture
def bench(url, tmp_path):
    def run(*options):
        command = [sys.executable, "-m", "benchmarks", "--rounds=1", "--seconds=1", "--tool=echo"]
        command += ['--arguments={"text": "thé"}', f"--output={tmp_path}"]
        command += [option.replace("URL", url) for option in options]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)

    return run


def test_the_expected_text_need_not_be_ascii(bench):
    done = bench("--url=URL", "--expect=thé")
    assert done.returncode == 0, done.stderr
    assert "| HTTP | yours |" in done.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--url=URL", "--expect=tea"], "thé"),
        (["--url=URL", "--arguments={}"], "text: is required"),
        (["--url=URL/elsewhere"], "answered 404"),
        (["--command=no-such-program"], "no-such-program"),
        (["--only=nothing"], "No row has 'nothing'"),
    ],
)
def test_a_mistake_ends_the_run_with_its_cause(bench, options, cause):
    done = bench(*options)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ")
    assert cause in done.stderr
