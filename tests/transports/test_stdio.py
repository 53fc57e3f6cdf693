import json
import os
import subprocess
import sys

import pytest
import trio
import trio.testing

from mcpipe import Limits
from tests.processes import MCPIPE
from tests.transports import served
from tests.wire import PATIENCE, Wire, initialize, message, open_wire, text_of

COMMAND = [sys.executable, served.__file__]


def line(id, tool, **arguments):
    call = message("tools/call", {"name": tool, "arguments": arguments}, id)
    return json.dumps(call, ensure_ascii=False).encode()


def run(data, command=COMMAND, **options):
    done = subprocess.run(command, input=data, capture_output=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stderr
    return done, {reply["id"]: reply for reply in map(json.loads, done.stdout.splitlines())}


HELLO = b'{"jsonrpc":"2.0","id":0,"method":"initialize","params":{}}'


def test_untidy_lines_under_a_c_locale_give_clean_utf8():
    data = b"\xef\xbb\xbf" + HELLO + b"\r\n\r\n  \n{oops\r\n" + line(1, "kit_echo", text="Привет")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done, replies = run(data, env=os.environ | locale)
    assert replies[None]["error"]["code"] == -32700
    assert text_of(replies[1]) == "Привет"
    assert "Привет".encode() in done.stdout and b"\r" not in done.stdout
    assert done.stdout.count(b"\n") == 3


def test_a_running_call_finishes_at_eof_and_no_http_library_is_loaded():
    command = [sys.executable, "-X", "importtime", *MCPIPE[1:], "run", served.__file__]
    done, replies = run(b"\n".join([HELLO, line(1, "kit_nap"), b""]), command)
    assert text_of(replies[1]) == "rested"
    assert b" mcpipe.server" in done.stderr
    assert b"hypercorn" not in done.stderr and b"httpx" not in done.stderr


def test_input_and_output_may_be_files(tmp_path):
    (tmp_path / "in").write_bytes(b"\n".join([HELLO, line(1, "kit_add", a=1, b=2)]))
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as sink:
        subprocess.run(COMMAND, stdin=source, stdout=sink, check=True, timeout=PATIENCE)
    assert text_of(json.loads((tmp_path / "out").read_text().splitlines()[1])) == "3"


async def test_a_stray_print_and_a_child_that_reads_stdin_leave_the_stream_alone(nursery, tmp_path):
    with open(tmp_path / "stderr", "w") as stderr:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        process = await nursery.start(
            lambda task_status: trio.run_process(COMMAND, task_status=task_status, **pipes)
        )
    wire = Wire(process.stdio, "2025-11-25")
    await wire.exchange(initialize())
    assert text_of(await wire.exchange(wire.call(1, "kit_litter"))) == "child read 0"
    assert text_of(await wire.exchange(wire.call(2, "kit_add", a=1, b=2))) == "3"
    await process.stdin.aclose()
    assert await process.wait() == 0
    assert (tmp_path / "stderr").read_text().splitlines() == ["stray output", "child output"]


async def test_past_max_in_flight_requests_wait_and_cancellations_get_through(era):
    async with open_wire(served.build(limits=Limits(max_in_flight=2)), era) as wire:
        await wire.send(
            *(wire.call(id, "kit_wait", event="never") for id in (1, 2)),
            *(wire.call(id, "kit_add", a=id, b=0) for id in (3, 4, 5)),
        )
        await trio.testing.wait_all_tasks_blocked()
        for id in (4, 1):
            await wire.send(message("notifications/cancelled", {"requestId": id}))
        assert [(await wire.receive())["id"] for _ in range(2)] == [3, 5]


async def test_past_max_in_flight_the_answer_to_a_question_gets_through():
    server = served.build(limits=Limits(max_in_flight=1))
    async with open_wire(server, capabilities={"elicitation": {}}) as wire:
        question = await wire.exchange(wire.call(1, "kit_ask"))
        answer = {"action": "accept", "content": {"value": "Ada"}}
        await wire.send(
            wire.call(2, "kit_add", a=1, b=1),
            {"jsonrpc": "2.0", "id": question["id"], "result": answer},
        )
        assert [text_of(await wire.receive()) for _ in range(2)] == ["Hello, Ada", "2"]


async def test_a_flood_behind_stuck_calls_is_refused_by_the_name_of_the_limit(era, autojump_clock):
    server = served.build(limits=Limits(max_in_flight=1, max_message_bytes=2000))
    async with open_wire(server, era) as wire:
        await wire.send(*(wire.call(id, "kit_wait", event="never") for id in range(1, 20)))
        assert "max_in_flight" in (await wire.receive())["error"]["message"]


@pytest.mark.parametrize("size", [1, 7, 4096])
async def test_chunk_boundaries_make_no_difference(size):
    async with open_wire(served.build(limits=Limits(max_message_bytes=300))) as wire:
        data = b"\r\n".join([line(1, "kit_echo", text="x" * 900), line(2, "kit_echo", text="ёж")])
        for start in range(0, len(data) + 1, size):
            await wire.stream.send_all((data + b"\n")[start : start + size])
        refusal = await wire.receive()
        assert refusal["id"] == 1 and "max_message_bytes" in refusal["error"]["message"]
        assert text_of(await wire.receive()) == "ёж"
