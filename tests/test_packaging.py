"""The package as users get it: from a wheel or a git URL, and outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.processes import ROOT
from tests.test_docs import BLOCK

RUN_EXAMPLE = """
import company, middleware, mcpipe.middleware, mcpipe.transports, trio
trio.run(company.test_quiz)
print(middleware.OWNER, mcpipe.middleware.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the source as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("mcpipe", "middleware", "transports"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "-w",
        folder,
        repository,
    )
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_holds_every_module_and_nothing_at_the_top_level(wheel):
    sources = {
        os.path.relpath(os.path.join(folder, name), ROOT)
        for folder, _, names in os.walk(ROOT / "mcpipe", followlinks=True)
        for name in names
        if name.endswith((".py", ".typed"))
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name
    } == sources


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_the_readme_example_runs_beside_a_users_own_middleware_module(origin, request, tmp_path):
    if origin == "wheel":
        source = request.getfixturevalue("wheel")
    else:
        source = f"git+{request.getfixturevalue('repository').as_uri()}"
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-compile",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        source,
    )
    (tmp_path / "company.py").write_text("\n".join(BLOCK.findall((ROOT / "README.md").read_text())))
    (tmp_path / "middleware.py").write_text("OWNER = 'mine'")
    # Without `site`, the editable install is out of sight and only the dependencies are found.
    env = {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    output = run(sys.executable, "-S", "-c", RUN_EXAMPLE, cwd=tmp_path, env=env)
    assert output.split() == ["mine", str(site / "mcpipe/middleware/__init__.py")]


def test_a_plain_server_imports_no_feature_that_it_does_not_use():
    script = (
        "import sys, mcpipe; server = mcpipe.Server('s');"
        "server.add_tool(lambda: 'hi', name='greet'); server.run(); print(*sys.modules)"
    )
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    calls = {"initialize": hello, "tools/list": {}, "tools/call": {"name": "greet"}}
    lines = [
        json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}) + "\n"
        for method, params in calls.items()
    ]
    *replies, modules = run(sys.executable, "-c", script, input="".join(lines)).splitlines()
    assert {reply["id"] for reply in map(json.loads, replies) if "result" in reply} == set(calls)
    imported = set(modules.split())
    unused = ["auth", "client", "cluster.store", "edge.toolset_endpoints", "extensions", "gateway"]
    unused += ["middleware", "openapi", "proxy", "redis", "registry.views", "routing.edit"]
    unused += ["routing.mount", "serving", "skills", "tasks", "toolset"]
    assert "mcpipe.server" in imported
    assert not imported & {"asyncio", "sqlite3", "yaml", *(f"mcpipe.{name}" for name in unused)}


def test_serving_stdio_imports_no_http_code():
    script = (
        "import sys, mcpipe.cli.run, mcpipe.middleware; mcpipe.Server('s').run();"
        "print(*sorted({name.split('.')[0] for name in sys.modules}))"
    )
    imported = set(run(sys.executable, "-c", script, input="").split())
    assert "trio" in imported
    assert not imported & {
        "hypercorn",
        "httpx2",
        "h11",
        "wsproto",
        "uvicorn",
        "cryptography",
        "rich",
    }


def test_one_middleware_imports_no_other():
    script = "import sys; from mcpipe.middleware import Recovery; print(*sys.modules)"
    imported = run(sys.executable, "-c", script).split()
    ours = {name.removeprefix("mcpipe.middleware.") for name in imported if ".middleware." in name}
    assert ours == {"recovery", "callbacks"}
