"""The audit log: what its records hold, and that every call leaves one."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
import time

import attrs
import pytest
import trio
import trio.testing

from mcpipe import Client, Context, Server, ToolError, errors
from mcpipe.gateway import ConfigError, Gateway
from mcpipe.middleware import AuditLog, CallEvent, OnCall
from tests.conftest import MODERN
from tests.helpers import refused
from tests.middleware.test_single_use import round_after
from tests.wire import PATIENCE, open_wire

EVENT = CallEvent("t", None, 1.0, False, None, 2, None, "ok", None, None)
SCRIPT = """
import os, resource, signal, sys, trio
from mcpipe import Client, Server
from mcpipe.middleware import AuditLog, OnCall

path = sys.argv[1]
server = Server("s", middleware=[OnCall(AuditLog(path, **%r))])

@server.tool
async def t() -> None: ...

@server.tool
async def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)

async def calls(*steps):
    async with Client(server) as client:
        for step in steps:
            step() if callable(step) else await client.call_tool(step)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "audit.jsonl"


def read(path, *keys):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [tuple(record[key] for key in keys) for record in records] if keys else records


def in_a_process(path, code, **options):
    command = [sys.executable, "-c", SCRIPT % options + code, path]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def build(path, ran=None, **options):
    server = Server("s", middleware=[OnCall(AuditLog(path, **options))])

    @server.tool
    async def t(text: str = "") -> None:
        if ran is not None:
            ran.append(text)

    @server.tool
    async def login(user: str, details: dict) -> None:
        raise ToolError(f"{user} cannot use {details.pop('password')}")

    @server.tool
    async def outer(ctx: Context) -> None:
        await ctx.call_tool("t")
        await ctx.elicit("More?", str)

    @server.tool
    async def hang() -> None:
        await trio.sleep_forever()

    server.add_resource("x://a", "text")
    server.add_prompt(lambda: "Hello", name="p")
    return server


LOGIN = {"user": "ann", "details": {"password": "hunter2", "url": "db://me:swordfish@db/x"}}


async def test_by_default_no_text_of_a_call_is_stored(connect, path, nursery):
    url = await nursery.start(lambda **status: build(path).serve_http(port=0, **status))
    async with connect(url) as client:
        await client.call_tool("login", LOGIN)
        await client.read_resource("x://a")
    [record] = read(path)
    assert (record["error"], record["address"]) == ("ToolError", "127.0.0.1")
    assert record["client"].startswith("mcpipe/") and record["call_id"]
    assert "ann" not in path.read_text() and "hunter2" not in path.read_text()


async def test_arguments_and_errors_are_stored_masked(connect, path):
    async with connect(build(path, arguments=True, errors=True)) as client:
        await client.call_tool("login", LOGIN)
        await client.call_tool("login", {"user": "bob", "details": {"password": "xy" * 900}})
        await client.call_tool(
            "login", {"user": "eve", "details": {"a": [0] * 9999, "password": 7}}
        )
    first, cut, huge = read(path)
    details = {"password": "***", "url": "db://me:***@db/x"}
    assert first["arguments"] == {"user": "ann", "details": details}
    assert (first["error"], cut["error"]) == ("ann cannot use ***", "bob cannot use ***")
    assert huge["error"] == "ToolError" and len(json.dumps(huge)) < 20_000


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Authorization: Bearer abcdefgh1", "Authorization: ***"),
        ("send Bearer abcdefgh1 there", "send Bearer *** there"),
        ('{"api_key": "a b", "n": 1}', '{"api_key": ***, "n": 1}'),
        ("http://h:80/?access_token=abc&page=2", "http://h:80/?access_token=***&page=2"),
        ("use eyJhbGciOiJI.eyJzdWIi.c2ln now", "use *** now"),
        ("max_tokens=5 \u2028", "max_tokens=5 \u2028"),
    ],
)
async def test_secrets_inside_a_text(path, text, shown):
    async with Client(build(path, arguments=True)) as client:
        await client.call_tool("t", {"text": text})
    assert read(path, "arguments") == [({"text": shown},)]


async def test_reads_and_prompts(connect, path):
    async with connect(build(path, reads=True)) as client:
        await client.read_resource("x://a")
        await client.get_prompt("p")
    assert read(path, "method", "tool") == [("resources/read", "x://a"), ("prompts/get", "p")]


async def test_a_round_that_is_never_answered_and_its_inner_call_are_recorded(path, autojump_clock):
    server, second = build(path), path.with_name("second.jsonl")
    parent = Server("parent", middleware=[OnCall(AuditLog(second))])
    parent.mount(server)
    async with open_wire(parent, MODERN) as wire:
        await wire.exchange(round_after(None, "outer"))
    await trio.sleep(301)
    for log in (path, second):
        assert read(log, "tool", "outcome", "error") == [
            ("t", "ok", None),
            ("outer", "cancelled", "unanswered"),
        ]
    inner, outer = read(path)
    assert inner["call_id"].startswith(outer["call_id"] + "/")


@pytest.mark.parametrize("servers", [1, 2])
async def test_a_call_that_is_answered_has_one_record(path, autojump_clock, servers):
    def replica():
        server = Server("s", secret="a secret that both have" * 2)
        server.use(OnCall(AuditLog(path)))

        @server.tool
        async def chat(ctx: Context) -> None:
            for question in ("First?", "Second?"):
                await ctx.elicit(question, str)

        return server

    replicas, asked = [replica() for _ in range(servers)], None
    for turn in range(3):
        async with open_wire(replicas[turn % servers], MODERN) as wire:
            asked = (await wire.exchange(round_after(asked, "chat")))["result"]
    await trio.sleep(1000)
    assert read(path, "tool", "outcome") == [("chat", "ok")]


async def test_with_starts_each_round_is_recorded_at_once(path):
    async with open_wire(build(path, starts=True), MODERN) as wire:
        await wire.exchange(round_after(None, "outer"))
    assert [o for tool, o in read(path, "tool", "outcome") if tool == "outer"] == [
        "started",
        "paused",
    ]


def test_a_call_that_waits_for_an_answer_is_recorded_when_the_loop_ends(path):
    async def main():
        async with open_wire(build(path), MODERN) as wire:
            await wire.exchange(round_after(None, "outer"))

    trio.run(main)
    assert read(path, "tool", "outcome") == [("t", "ok"), ("outer", "cancelled")]


async def test_a_call_that_is_cut_off_by_shutdown(path, era):
    async with open_wire(build(path), era) as wire:
        await wire.send(wire.call(1, "hang"))
        await trio.testing.wait_all_tasks_blocked()
    assert read(path, "tool", "outcome") == [("hang", "cancelled")]


@pytest.mark.parametrize("result", [{"isError": True, "content": [{"text": 1}, 2]}, ["no dict"]])
async def test_a_malformed_result_is_recorded(path, result):
    server = build(path)

    @server.use
    async def broken(request, call_next):
        return result

    async with open_wire(server, MODERN) as wire:
        await wire.exchange(wire.call(1, "t"))
    assert read(path, "tool") == [("t",)]


async def test_a_stalled_loop_does_not_cancel_a_callback(mock_clock):
    events = []

    async def callback(event):
        await trio.lowlevel.checkpoint()
        mock_clock.jump(60)
        for _ in range(5):
            await trio.lowlevel.checkpoint()
        events.append(event.name)

    server = Server("s", middleware=[OnCall(callback)])
    server.add_tool(lambda: None, name="t")
    async with Client(server, timeout=600) as client:
        await client.call_tool("t")
    assert events == ["t"]


async def test_rotation_by_renaming_and_by_truncating(path):
    log = AuditLog(path)
    await log(EVENT)
    old = path.rename(path.with_suffix(".1"))
    path.touch()
    await log(EVENT)
    assert len(read(old)) == len(read(path)) == 1
    os.truncate(path, 0)
    await log(EVENT)
    assert len(read(path)) == 1


async def test_the_line_after_another_writers_fragment_parses(path):
    log = AuditLog(path)
    await log(EVENT)
    with path.open("a") as file:
        file.write('{"version": 1, "ti')
    await log(EVENT)
    _, fragment, last = path.read_text().splitlines()
    assert fragment.endswith('"ti') and json.loads(last)["tool"] == "t"


def test_a_short_write_goes_to_the_ordinary_log_and_the_next_line_parses(path):
    code = """
before = resource.getrlimit(resource.RLIMIT_FSIZE)
def limit(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
trio.run(calls, limit(40), "t", limit(before[0]), "t")
"""
    logged = in_a_process(path, code).stderr
    fragment, last = path.read_text().splitlines()
    assert len(fragment) == 40 and json.loads(last)["outcome"] == "ok"
    assert json.loads(logged.partition("The record: ")[2])["outcome"] == "ok"


@pytest.mark.usefixtures("ordinary_exit")
def test_no_descriptor_is_needed_even_to_follow_a_rotation(path):
    code = """
def exhaust():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    try:
        while True:
            os.dup(0)
    except OSError:
        pass
trio.run(calls, "t", exhaust, "t", lambda: os.rename(path, path + ".1"), "t")
"""
    assert in_a_process(path, code).stderr == ""
    assert (len(read(path.with_suffix(".jsonl.1"))), len(read(path))) == (2, 1)


def test_a_killed_call_leaves_its_start(path):
    assert in_a_process(path, 'trio.run(calls, "die")', starts=True).returncode == -signal.SIGKILL
    assert read(path, "tool", "outcome") == [("die", "started")]


@pytest.mark.usefixtures("ordinary_exit")
def test_forked_workers_share_the_file(path):
    code = """
for _ in range(3):
    if not os.fork():
        trio.run(calls, *["t"] * 500)
        os._exit(0)
for _ in range(3):
    os.wait()
"""
    assert in_a_process(path, code).stderr == ""
    assert len(set(read(path, "call_id"))) == 1500


@pytest.mark.parametrize("required", [False, True])
async def test_while_the_file_cannot_be_written(connect, path, caplog, ran, required):
    async with connect(build(path, ran, required=required)) as client:
        path.unlink()
        path.mkdir()
        if required:
            with refused(errors.UNAVAILABLE, "audit log"):
                await client.call_tool("t")
        else:
            await client.call_tool("t")
        assert len(ran) == (not required)
        assert f'"outcome": "{"refused" if required else "ok"}"' in caplog.text
        path.rmdir()
        await client.call_tool("t")
    assert read(path, "outcome") == [("started",)] * required + [("ok",)]


async def test_a_full_fifo_holds_up_its_records_and_not_the_loop(path, caplog, nursery):
    os.mkfifo(path)
    log = AuditLog(path)
    await log(EVENT)
    assert "The record" in caplog.text  # There was no reader.
    caplog.clear()
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if sys.platform == "linux":
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 4096)
    long = attrs.evolve(EVENT, source="x" * 10_000)  # More than a pipe takes at once.
    for event in [long, EVENT, EVENT] * 100:
        nursery.start_soon(log, event)
    await trio.testing.wait_all_tasks_blocked()
    data = b""
    async with trio.lowlevel.FdStream(reader) as stream:
        with trio.fail_after(PATIENCE):
            while data.count(b"\n") < 300:
                data += await stream.receive_some()
    assert [json.loads(line)["tool"] for line in data.splitlines()] == ["t"] * 300
    assert not caplog.text


async def test_a_stalled_disk_holds_up_the_loop_once(path, monkeypatch, caplog, mock_clock):
    log, real, freed, began = AuditLog(path), os.write, threading.Event(), threading.Event()

    def write(fd, data):
        if threading.current_thread() is threading.main_thread():
            time.sleep(0.06)
        else:
            began.set()
            freed.wait(PATIENCE)
        return real(fd, data)

    monkeypatch.setattr(os, "write", write)
    await log(EVENT)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(log, EVENT)
        assert await trio.to_thread.run_sync(began.wait, PATIENCE)
        mock_clock.jump(6)
    await log(EVENT)
    assert caplog.text.count("The record") == 2
    freed.set()


async def test_options_that_a_wrapper_hides_from_on_call_are_reported(path, caplog):
    await AuditLog(path, required=True)(EVENT)
    assert "given to OnCall itself" in caplog.text and len(read(path)) == 1


async def test_a_gateway_file_takes_the_options(path):
    audit = {"path": str(path), "starts": True, "arguments": True}
    async with Client(Gateway({"mcpipe": {"audit_log": audit, "resource_tools": True}})) as client:
        await client.call_tool("list_mcp_resources")
    assert read(path, "outcome", "arguments") == [("started", {}), ("ok", {})]
    with pytest.raises(ConfigError, match=r"audit_log\.start"):
        Gateway({"mcpipe": {"audit_log": {"path": str(path), "start": True}}})
