"""Servers and gateways in processes of their own, and the command line."""

import json
import os
import socket
import subprocess
import sys

import httpx2
import mcp
import pytest
import trio

from mcpipe import Client, Command, Server
from tests.conftest import LEGACY, MODERN
from tests.processes import MCPIPE, free_port, listening
from tests.windows.helpers import SERVER, TEXT, launcher, wait_until_gone
from tests.wire import PATIENCE, initialize, message, text_of


def official_client(mode, *args, **env):
    target = mcp.StdioServerParameters(command=sys.executable, args=list(args), env=env)
    return mcp.Client(target, mode=mode)


def mcpipe(*args, **options):
    done = subprocess.run([*MCPIPE, *args], capture_output=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.parametrize(
    ("runtime", "mode", "spoken"), [("trio", "legacy", LEGACY), ("asyncio", MODERN, MODERN)]
)
async def test_the_official_client_calls_a_server_that_prints(runtime, mode, spoken):
    with trio.fail_after(PATIENCE):
        async with official_client(mode, SERVER, RUNTIME=runtime) as client:
            assert client.protocol_version == spoken
            assert (await client.call_tool("echo", {"text": TEXT})).content[0].text == TEXT
            if runtime == "asyncio":
                assert (await client.call_tool("run_on_asyncio", {})).content[0].text == "ran"


async def test_the_official_client_calls_a_gateway_which_keeps_an_audit_log(tmp_path):
    line = f'"{launcher(tmp_path / "my tools")}" C:\\data'
    config = {"mcpServers": {"app": {"command": line}}, "mcpipe": {"audit_log": "audit.jsonl"}}
    (file := tmp_path / "gateway.json").write_text(json.dumps(config), "utf-8-sig")
    with trio.fail_after(2 * PATIENCE):
        async with official_client("auto", *MCPIPE[1:], "gateway", str(file)) as client:
            # A listing waits only so long for a backend that is starting.
            while "app_echo" not in {tool.name for tool in (await client.list_tools()).tools}:
                await trio.sleep(0.2)
            assert (await client.call_tool("app_echo", {"text": TEXT})).content[0].text == TEXT
            seen = (await client.call_tool("app_surroundings", {})).structured_content
            pids = (await client.call_tool("app_start_child", {})).structured_content
    assert seen["arguments"] == ["C:\\data"]
    wait_until_gone(*pids.values())
    log = (tmp_path / "audit.jsonl").read_bytes()
    assert log.count(b"\n") == 3 and b"\r" not in log and b"app_echo" in log


async def test_a_gateway_reloads_and_reports_its_metrics_and_status(tmp_path):
    def save(name):
        servers = {name: {"command": sys.executable, "args": [SERVER]}}
        options = {"metrics": "public", "status": "public"}
        file.write_text(json.dumps({"mcpServers": servers, "mcpipe": options}))

    async def child_of(name):
        while f"{name}_echo" not in {tool.name for tool in await client.list_tools()}:
            await trio.sleep(0.2)
        return (await client.call_tool(f"{name}_start_child")).structured_content.values()

    file, port = tmp_path / "gateway.json", free_port()
    url = f"http://127.0.0.1:{port}"
    save("old")
    with listening([*MCPIPE, "gateway", file, "--http", "--port", str(port), "--reload"], port):
        with trio.fail_after(4 * PATIENCE):
            async with Client(f"{url}/mcp") as client:
                first = await child_of("old")
                save("new")
                second = await child_of("new")
        wait_until_gone(*first)
        metrics = httpx2.get(f"{url}/metrics", trust_env=False).text
        assert 'mcp_backend_up{worker="0",backend="new"} 1' in metrics and "\r" not in metrics
        assert mcpipe("status", url).splitlines()[1].split()[:2] == ["new", "up"]
    wait_until_gone(*second)


@pytest.mark.parametrize(("runtime", "name"), [("trio", "SIGBREAK"), ("asyncio", "SIGINT")])
@pytest.mark.usefixtures("ordinary_exit")
def test_stdio_carries_large_messages_and_a_signal_ends_it_while_input_is_open(
    runtime, name, tmp_path
):
    def call(tool, **arguments):
        return exchange(message("tools/call", {"name": tool, "arguments": arguments}, 2))

    def exchange(request):
        process.stdin.write(json.dumps(request, ensure_ascii=False).encode() + b"\r\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    with open(tmp_path / "log", "wb") as log:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        env = os.environ | {"RUNTIME": runtime}
        with subprocess.Popen([*MCPIPE, "run", SERVER], env=env, **pipes) as process:
            exchange(initialize())
            assert text_of(call("echo", text=TEXT * 20_000)) == TEXT * 20_000
            assert text_of(call("interrupt", name=name)) == "finished"
            assert process.wait(PATIENCE) == 0 and process.stdout.read() == b""
    said = (tmp_path / "log").read_bytes()
    assert b"stray output" in said and b"torn down" in said and b"Traceback" not in said


@pytest.mark.parametrize(("worker", "name"), [("asyncio", "SIGBREAK"), ("trio", "SIGINT")])
async def test_http_and_websocket_serve_until_a_signal(worker, name):
    port = free_port()
    command = [*MCPIPE, "run", SERVER, "--http", "--port", str(port), "-k", worker]
    options = {"env": os.environ | {"RUNTIME": worker}, "stdout": subprocess.PIPE}
    with listening(command, port, **options) as process:
        for scheme, era in [("ws", MODERN), ("http", LEGACY), ("http", MODERN)]:
            async with Client(f"{scheme}://127.0.0.1:{port}/mcp", protocol_version=era) as client:
                assert (await client.call_tool("echo", {"text": TEXT})).text == TEXT
                if (scheme, era) == ("http", MODERN):
                    if worker == "asyncio":
                        assert (await client.call_tool("run_on_asyncio")).text == "ran"
                    assert (await client.call_tool("interrupt", {"name": name})).text == "finished"
        assert process.wait(PATIENCE) == 0 and b"torn down" in process.stdout.read()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"workers": 2}, "Several workers need fork"),
        ({"worker_class": "uvicorn"}, "needs uvloop"),
        ({}, "the port is in use"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(options, said):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(SystemExit, match=f"^Error: .*{said}.*\\Z"):
            Server("refused").run("http", port=taken.getsockname()[1], **options)


async def test_the_entry_that_config_prints_works_from_another_folder(tmp_path):
    printed = mcpipe("config", "windows\\server.py:server", cwd=os.path.dirname(SERVER) + "\\..")
    entry = json.loads(printed)["mcpServers"]["window"]
    async with Client(Command(entry["command"], *entry["args"], cwd=tmp_path)) as client:
        assert (await client.call_tool("echo", {"text": "hi"})).text == "hi"


def test_config_spells_out_a_batch_file_and_a_folder(tmp_path):
    path = launcher(tmp_path / "bin", "npx")
    env = os.environ | {"PATH": f"{path.parent};{os.environ['PATH']}"}
    printed = mcpipe("config", "npx -y files bin\\", "--name", "files", cwd=tmp_path, env=env)
    entry = json.loads(printed)["mcpServers"]["files"]
    assert os.path.normcase(entry["command"]) == os.path.normcase(path)
    assert entry["args"] == ["-y", "files", str(path.parent)]


def test_call_leaves_its_arguments_alone_and_prints_utf8():
    assert mcpipe("call", SERVER, "echo", "text=世界 %PATH% $PATH").endswith(
        "世界 %PATH% $PATH\r\n"
    )
