"""The benchmark's checks of replies, and its arithmetic. No timing is judged."""

import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks import report
from benchmarks.__main__ import main
from benchmarks.calls import Calls
from benchmarks.cases import SDK, Case, Contender
from benchmarks.samples import Sample
from benchmarks.work import Work, WrongReply
from tests.processes import ROOT, mcpipe_http

pytestmark = pytest.mark.slow

ECHO = """
from mcpipe import Server

server = Server("echo")

@server.tool
async def echo(text: str) -> str:
    return text
"""

SHOP = """
from mcpipe import Context, Server

server = Server("shop")

@server.tool
async def add(a: int, b: int) -> int:
    return a + b

@server.tool(name="wait")
async def constant(a: int, b: int) -> int:
    return first.setdefault("sum", a + b)

@server.tool(name="plain")
async def longer(a: int, b: int) -> int:
    return int(f"{a + b}0")

@server.tool
async def progress(a: int, b: int, ctx: Context) -> int:
    await ctx.progress(1, 3)
    return a + b

@server.tool
async def ask(a: int) -> int:
    return a + a % 997 + 1

first = {}

if __name__ == "__main__":
    server.run()
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    source = tmp_path_factory.mktemp("bench") / "echo.py"
    source.write_text(ECHO)
    with mcpipe_http("run", source) as url:
        yield url


@pytest.fixture
def bench(url, tmp_path):
    def run(*options):
        command = ["--rounds=1", "--seconds=0.1", "--tool=echo"]
        command += ['--arguments={"text": "thé"}', f"--output={tmp_path}"]
        command += [option.replace("URL", url) for option in options]
        return CliRunner().invoke(main, command, catch_exceptions=False)

    return run


def test_the_expected_text_need_not_be_ascii(bench):
    done = bench("--url=URL", "--expect=thé")
    assert done.exit_code == 0, done.stderr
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
    assert done.exit_code == 1
    assert done.stderr.startswith("Error: ")
    assert cause in done.stderr


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The options that reach a server whose only right tool is `add`, by transport."""
    source = tmp_path_factory.mktemp("bench") / "shop.py"
    source.write_text(SHOP)
    with mcpipe_http("run", source) as url:
        command = shlex.join([sys.executable, str(source)])
        yield {"http": f"--url={url}", "stdio": f"--command={command}"}


@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_right_replies_pass(bench, shop, transport):
    done = bench(shop[transport], "--work=add")
    assert done.exit_code == 0, done.stderr


@pytest.mark.parametrize(
    ("transport", "work", "cause"),
    [
        ("http", "wait", "Expected"),
        ("stdio", "wait", "Expected"),
        ("http", "plain", "Expected"),
        ("http", "progress", "did not come"),
        ("stdio", "ask", "did not come"),
    ],
)
def test_a_server_that_skips_the_work_fails(bench, shop, transport, work, cause):
    done = bench(shop[transport], f"--work={work}")
    assert done.exit_code == 1
    assert cause in done.stderr


@pytest.mark.parametrize("wrong", ["text", "structuredContent", "request", None])
def test_every_record_is_compared_in_both_forms(wrong):
    calls = Calls(Work(tool="dataclasses"))
    request_id, request = calls.start()

    def value(form):
        arguments = json.loads(request)["params"]["arguments"]
        for order in arguments["orders"]:
            order["quantity"] += arguments["extra"]
        arguments["orders"][-1]["customer"]["name"] += "x" * (form == wrong)
        return {"orders": arguments["orders"]}

    content = [{"type": "text", "text": json.dumps(value("text"))}]
    result = {"content": content, "structuredContent": value("structuredContent")}
    reply = json.dumps({"jsonrpc": "2.0", "id": request_id, "result": result}).encode()
    if wrong:
        with pytest.raises(WrongReply):
            calls.receive(reply, request_id + (wrong == "request"))
    else:
        calls.receive(reply, request_id)
    assert len(calls.took) == (0 if wrong else 1)


def test_rows_run_on_both_eras(bench, tmp_path):
    done = bench("--no-peers", "--only=uvicorn: (asks|token)")
    assert done.exit_code == 0, done.stderr
    rows = json.loads((tmp_path / "performance.json").read_text())["rows"]
    assert [(row["row"], row["era"]) for row in rows] == [
        (f"uvicorn: {title}", era)
        for title in ("token, logs and rate limit", "asks a question")
        for era in ("modern", "legacy")
    ]


def test_ratios_are_taken_within_a_round_and_both_eras_must_meet_the_target():
    def rows(era, ours, theirs):
        case = Case("work", era, [Contender("mcpipe", None, "row", 2.5), Contender(SDK, None)])
        rates = {"mcpipe": ours, SDK: theirs}
        samples = {name: [Sample(rate, 1, 1, 1, 1) for rate in rates[name]] for name in rates}
        return report.summarize(case, samples)

    modern = rows("modern", [30, 40, 90], [10, 40, 30])
    legacy = rows("legacy", [2499], [1000])
    assert report.summary(modern).endswith("| 2.5× | 3.00× (1.0 to 3.0) |  | met |")
    assert report.summary(modern + legacy).endswith("| 2.49× (2.5 to 2.5) | **missed** |")


def test_the_tool_search_benchmark_counts_hits(tmp_path):
    tools = [{"name": "rain", "description": "Weather"}, {"name": "fares", "description": "Trains"}]
    cases = [{"query": "a train", "relevant": ["fares"]}, {"query": "wet?", "relevant": ["rain"]}]
    (tmp_path / "tools.json").write_text(json.dumps(tools))
    (tmp_path / "queries.jsonl").write_text("\n".join(map(json.dumps, cases)))
    command = [
        sys.executable,
        "-m",
        "benchmarks.tool_search",
        tmp_path,
        "--tools=20",
        "--no-fastmcp",
    ]
    assert "top 5: 50.0%" in subprocess.check_output(command, cwd=ROOT, text=True)
