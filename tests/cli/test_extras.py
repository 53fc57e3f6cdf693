"""A feature whose extra is missing is refused at once, in one line that says what to install."""

import json
import subprocess
import sys

import pytest

WITHOUT_EXTRAS = """
import sys
sys.modules |= dict.fromkeys(["coredis", "opentelemetry", "prometheus_client", "uvicorn"])
from mcpipe.cli import main
main()
"""
REDIS = "redis://127.0.0.1:1"

pytestmark = pytest.mark.usefixtures("ordinary_exit")


def assert_names_the_extra(folder, arguments, extra):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, *arguments.split()]
    done = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f'pip install "mcpipe[{extra}]"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "extra"),
    [(f"--store {REDIS}", "redis"), (f"--redis {REDIS}", "redis"), ("-k uvicorn", "uvicorn")],
)
def test_a_flag(folder, flags, extra):
    assert_names_the_extra(folder, f"run shop.py --http --port 0 {flags}", extra)


@pytest.mark.parametrize(
    ("section", "extra"), [({"store": REDIS}, "redis"), ({"tracing": True}, "otlp")]
)
def test_a_gateways_key(folder, section, extra):
    servers = {"shop": {"command": sys.executable, "args": ["shop.py"]}}
    (folder / "gateway.json").write_text(json.dumps({"mcpServers": servers, "mcpipe": section}))
    assert_names_the_extra(folder, "gateway gateway.json --check", extra)


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        (f"Server('s', store='{REDIS}')", "redis"),
        ("middleware.Tracing()", "tracing"),
        ("list(middleware.Metrics().collect())", "prometheus"),
    ],
)
def test_code(folder, code, extra):
    (folder / "mine.py").write_text(f"from mcpipe import Server, middleware\n{code}\n")
    assert_names_the_extra(folder, "run mine.py", extra)
