"""A real `mcpipe gateway` over servers written by others: it serves, recovers and cleans up."""

import contextlib
import json
import sys
import tempfile
import traceback
from pathlib import Path

import psutil
import trio

from mcpipe import Client, McpError
from mcpipe.errors import UNAVAILABLE
from tests.conformance.suite import REVISIONS
from tests.processes import MCPIPE, ROOT, free_port, listening

EVERYTHING = ROOT / ".node/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
SDK = Path(__file__).with_name("sdk_backend.py")
CONFIG = {
    "mcpServers": {
        "everything": {"command": "node", "args": [str(EVERYTHING), "stdio"]},
        "sdk": {"command": sys.executable, "args": [str(SDK)]},
    },
    "mcpipe": {
        "resource_tools": True,
        "servers": {name: {"startup_wait": 60} for name in ("everything", "sdk")},
    },
}
#: For each backend: its script, a quick call with its answer, and a slow one that reports progress.
BACKENDS = {
    "everything": (
        EVERYTHING,
        ("everything_echo", {"message": "hi"}, "Echo: hi"),
        ("everything_trigger-long-running-operation", {"duration": 600, "steps": 3000}),
    ),
    "sdk": (SDK, ("sdk_add", {"a": 2, "b": 3}, "5"), ("sdk_hang", {})),
}


def check():
    passed = True
    for era in REVISIONS:
        try:
            with tempfile.TemporaryDirectory() as folder:
                one_run(era, Path(folder) / "mcp.json")
        except Exception:
            traceback.print_exc()
            passed = False
            print(f"gateway, {era}: FAILED", flush=True)
        else:
            print(f"gateway, {era}: served, recovered from 2 kills, left no process", flush=True)
    return passed


def one_run(era, config):
    config.write_text(json.dumps(CONFIG))
    port = free_port()
    with listening([*MCPIPE, "gateway", config, "--http", "--port", str(port)], port) as process:
        gateway = psutil.Process(process.pid)
        trio.run(use, f"http://127.0.0.1:{port}/mcp", era, gateway)
        children = gateway.children(recursive=True)
        assert len(children) >= len(BACKENDS), children
        process.terminate()
        status = process.wait(60)
        left = [child for child in children if child.is_running()]
        for child in left:
            child.kill()
        assert not left, f"left behind: {left}"
        assert status == 0, f"exit status {status}"


async def use(url, era, gateway):
    with trio.fail_after(180):
        async with Client(url, protocol_version=era, on_sample=lambda _: "a sample") as client:
            await everything_crosses(client)
            for name in BACKENDS:
                await survives_a_kill(client, gateway, name)


async def everything_crosses(client):
    tools = {tool.name for tool in await client.list_tools()}
    assert {"everything_echo", "everything_get-sum", "sdk_add"} <= tools, tools
    for name in BACKENDS:
        await answers(client, name)
    asked = await client.call_tool("everything_trigger-sampling-request", {"prompt": "hi"})
    assert "a sample" in asked.text, asked
    assert {"everything_simple-prompt", "sdk_greet"} <= {
        p.name for p in await client.list_prompts()
    }
    prompt = await client.get_prompt("sdk_greet", {"name": "Ada"})
    assert prompt.messages[0].content.text == "Hello, Ada", prompt
    assert (await client.read_resource("note://sdk/motto"))[0].text == "Keep going"
    lines = (await client.call_tool("list_mcp_resources")).text.splitlines()
    assert {line.split()[0] for line in lines} == set(BACKENDS), lines
    server, uri, *_ = lines[0].split()
    read = await client.call_tool("read_mcp_resource", {"server": server, "uri": uri})
    assert not read.is_error and read.text == (await client.read_resource(uri))[0].text, read


async def answers(client, name):
    tool, arguments, expected = BACKENDS[name][1]
    result = await client.call_tool(tool, arguments)
    assert result.text == expected, result


def process_of(gateway, name):
    script = str(BACKENDS[name][0])
    [process] = [child for child in gateway.children(recursive=True) if script in child.cmdline()]
    return process


async def survives_a_kill(client, gateway, name):
    processes = {each: process_of(gateway, each) for each in BACKENDS}
    victim = processes.pop(name)

    def kill(progress):
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()

    try:
        result = await client.call_tool(*BACKENDS[name][2], on_progress=kill)
    except McpError as error:
        assert error.code == UNAVAILABLE and name in error.message, error
    else:
        raise AssertionError(f"The call to a killed backend gave {result}")
    for other in processes:
        await answers(client, other)
    while True:
        try:
            await answers(client, name)
            break
        except McpError as error:
            assert error.code == UNAVAILABLE, error
            await trio.sleep(0.1)
    assert not victim.is_running(), "The killed backend was not reaped"
    assert process_of(gateway, name) != victim
    assert all(process_of(gateway, other) == same for other, same in processes.items())
