"""inspect, call, read, check and config."""

import json
import os
import pty
import shlex
import subprocess
import sys

import pytest

from mcpipe import Client, Command
from tests.conftest import LEGACY
from tests.processes import MCPIPE, mcpipe_http

COMMAND = f"{shlex.quote(sys.executable)} shop.py"
FOREIGN = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("theirs")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

server.run()
"""


@pytest.mark.parametrize("target", ["shop.py", "shop", "shop:server", COMMAND])
def test_call_prints_only_the_text(mcpipe, target):
    done = mcpipe("call", target, "math_add", "a=2", "b=3")
    assert (done.returncode, done.stdout) == (0, "5\n")


def test_a_url_and_another_frameworks_file_are_targets(mcpipe, folder):
    with mcpipe_http("run", "shop.py", cwd=folder) as url:
        assert mcpipe("call", url, "math_add", "a=2").stdout == "3\n"
        assert mcpipe("read", url.replace("http", "ws"), "menu://today").stdout == "soup\n"
    (folder / "theirs.py").write_text(FOREIGN)
    assert mcpipe("call", "theirs.py", "add", "a=2", "b=3").stdout == "5\n"


def test_a_value_is_read_as_the_schema_says(mcpipe):
    assert mcpipe("call", "shop.py", "echo", "text=007", 'tags=["a=b"]').stdout == "007 a=b\n"
    whole = json.loads(mcpipe("call", "shop.py", "math_add", "a:=2", "--json").stdout)
    assert whole["structuredContent"] == {"result": 3}


@pytest.mark.parametrize("flags", [(), ("--protocol-version", LEGACY)])
def test_a_question_is_asked_until_its_answer_fits(mcpipe, flags):
    done = mcpipe("call", "shop.py", "order", *flags, input="many\n4\n")
    assert (done.returncode, done.stdout) == (0, "4 ordered\n")
    assert done.stderr.count("(integer)") == 2
    unanswered = mcpipe("call", "shop.py", "order", *flags)
    assert (unanswered.returncode, unanswered.stdout) == (1, "")
    assert "Nothing ordered" in unanswered.stderr


def test_a_terminal_gets_a_progress_bar(folder):
    ours, theirs = pty.openpty()
    command, env = [*MCPIPE, "call", "shop.py", "order"], {**os.environ, "TERM": "xterm"}
    subprocess.run(command, cwd=folder, input=b"4\n", stderr=theirs, env=env, check=True)
    assert b"50%" in os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)


def test_a_terminal_sees_the_progress_of_a_task(tmp_path):
    (tmp_path / "jobs.py").write_text("""
import trio, mcpipe
server = mcpipe.Server("jobs")
@server.tool(task="required")
async def job(ctx: mcpipe.Context):
    await trio.sleep(0.2)
    await ctx.progress(3, 10, "Reading")
    await trio.sleep(1)
    return "done"
""")
    ours, theirs = pty.openpty()
    command, env = [*MCPIPE, "call", "jobs.py", "job"], {**os.environ, "TERM": "xterm"}
    assert subprocess.check_output(command, cwd=tmp_path, stderr=theirs, env=env) == b"done\n"
    shown = os.read(ours, 65536)
    assert b"Reading" in shown and b"30%" in shown
    os.close(ours)
    os.close(theirs)


def test_a_scoped_tool_needs_its_scope(mcpipe, folder):
    source = (folder / "shop.py").read_text()
    (folder / "shop.py").write_text(source.replace('prefix="math"', 'prefix="m", scopes=["x"]'))
    assert "Insufficient scope" in mcpipe("call", "shop.py", "m_add", "a=1").stderr
    assert mcpipe("call", "shop.py", "m_add", "a=1", "--scope", "x").stdout == "2\n"
    assert "m_add" in mcpipe("inspect", "shop.py").stdout


def test_read_writes_bytes_as_they_are(mcpipe):
    assert mcpipe("read", "shop.py", "logo://3", text=False).stdout == b"\xff\xff\xff"


def test_inspect_shows_entries_and_the_chain_of_each_mount(mcpipe):
    shown = mcpipe("inspect", "shop.py").stdout
    for part in ("shop 2.0", "b?: integer", "logo://{size}", "greet", "Logging > Timing"):
        assert part in shown
    found = json.loads(mcpipe("inspect", "shop.py", "--json").stdout)
    assert {tool["name"] for tool in found["tools"]} == {"math_add", "echo", "order"}
    assert found["tree"]["mounts"][0]["chain"] == ["Logging", "Timing"]
    assert "tree" not in json.loads(mcpipe("inspect", COMMAND, "--json").stdout)


@pytest.mark.parametrize(
    ("options", "status", "finding"),
    [
        ("description='x'", 0, "errors: 0, warnings: 0"),
        ("", 0, "no description"),
        ("name='a.b'", 1, "more than letters"),
        ("name='a' * 65", 1, "65 characters"),
        ("name='hidden.one', scopes={'admin'}", 1, "more than letters"),
        ("input_schema={'type': 'object', 'anyOf': [{}]}", 1, "anyOf at its root"),
        ("input_schema={'type': 'object', 'properties': {'a': {'type': 'array'}}}", 1, "no items"),
    ],
)
def test_check_names_what_hosts_refuse(mcpipe, folder, options, status, finding):
    source = "from mcpipe import Server\nserver = Server('s')\ndef f(a: dict): ...\n"
    (folder / "odd.py").write_text(f"{source}server.add_tool(f, {options})")
    done = mcpipe("check", "odd.py")
    assert done.returncode == status
    assert finding in done.stdout
    assert ("fix:" in done.stdout) == (options != "description='x'")


@pytest.mark.parametrize(
    ("target", "host", "section"),
    [
        ("shop.py", "claude-code", "mcpServers"),
        ("shop", "claude-desktop", "mcpServers"),
        ("shop.py:server", "cursor", "mcpServers"),
        (COMMAND, "vscode", "servers"),
    ],
)
async def test_a_config_entry_works_from_any_folder(mcpipe, target, host, section):
    entry = json.loads(mcpipe("config", target, "--for", host).stdout)[section]["shop"]
    command = Command(entry["command"], *entry["args"], env=entry.get("env"), cwd="/")
    async with Client(command) as client:
        assert (await client.call_tool("math_add", {"a": 2})).text == "3"


SHOPS_OWN = ("imported", "resources/read", "tools/call")
BROKEN = {
    "syntax.py": "def f(:",
    "raises.py": "import os\nos.environ['NO_SUCH_KEY']",
    "empty.py": "",
    "hint.py": "from mcpipe import Server\ns = Server('s')\n@s.tool\ndef f(*names): ...",
    "life.py": "import mcpipe\nasync def f():\n 1 / 0\n yield\ns = mcpipe.Server('s', lifespan=f)",
}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run nothing.py", "There is no file nothing.py"),
        ("run nothing.py --reload", "There is no file nothing.py"),
        ("run syntax.py", "syntax.py, line 1: SyntaxError"),
        ("run raises.py --http", "raises.py, line 2: KeyError: 'NO_SUCH_KEY'"),
        ("run empty.py", "defines no Server"),
        ("run hint.py", "hint.py, line 3: TypeError"),
        ("run life.py", "life.py, line 3: ZeroDivisionError"),
        ("run life.py --http --port 0", "life.py, line 3: ZeroDivisionError"),
        ("run shop.py:nope", "nothing named 'nope'"),
        ("run shop.py --port 9", "--port needs --http"),
        ("run shop.py --http --redis localhost", "redis://"),
        ("run shop.py --http --trust-proxy nginx", "'nginx'"),
        ("inspect life.py", "life.py, line 3: ZeroDivisionError"),
        ("call shop.py math_ad", "try 'math_add'"),
        ("call shop.py math_add 2", "NAME=VALUE"),
        ("call 'no-such-program x' add", "no-such-program"),
        ("call http:// add", "URL"),
        ("read shop.py menu://never", "not found"),
    ],
)
@pytest.mark.usefixtures("ordinary_exit")
def test_a_mistake_is_one_line(mcpipe, folder, arguments, cause):
    for name, source in BROKEN.items():
        (folder / name).write_text(source)
    done = mcpipe(*shlex.split(arguments))
    lines = [line for line in done.stderr.splitlines() if not line.startswith(SHOPS_OWN)]
    assert done.returncode != 0
    assert len(lines) == 1, done.stderr
    assert cause in lines[0]


def test_a_timeout_must_be_positive(mcpipe):
    done = mcpipe("call", "shop.py", "math_add", "a=1", "--timeout=-1")
    assert done.returncode == 2
    assert "Invalid value for '--timeout'" in done.stderr


SEARCHED = """
from mcpipe.middleware import ToolSearch
from shop import server
server.add_tool(lambda: 0, name="math_odd")
server.use(ToolSearch(always=["math_odd"]))
"""


def test_an_unlisted_tool_is_called_though_its_name_is_like_a_listed_one(mcpipe, folder):
    (folder / "searched.py").write_text(SEARCHED)
    assert mcpipe("call", "searched.py", "math_add", "a=2").stdout == "3\n"


def test_a_failure_of_an_unlisted_tool_names_the_listed_one_like_it(mcpipe, folder):
    (folder / "searched.py").write_text(SEARCHED)
    done = mcpipe("call", "searched.py", "math_add", "a=two")
    assert done.returncode == 1 and "'math_add' is not listed, but 'math_odd' is" in done.stderr
