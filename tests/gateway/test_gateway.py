"""A gateway at work, over real backends."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from joserfc import jwk, jwt

from mcpipe import Client, Command, Identity, McpError, Server
from mcpipe.errors import FORBIDDEN, INVALID_PARAMS, RATE_LIMITED
from mcpipe.gateway import Gateway
from tests.gateway.backend import server as backend
from tests.gateway.conftest import BACKEND, PATIENT
from tests.processes import MCPIPE, ROOT

ADD = {"a": 2, "b": 3}


@pytest.fixture
async def remote(nursery):
    """The entry of a backend that is served over HTTP."""
    return {"url": await nursery.start(lambda task_status: serve(backend, task_status))}


def serve(server, task_status):
    return server.serve_http(port=0, task_status=task_status)


async def names(client):
    return {tool.name for tool in await client.list_tools()}


async def code_of(call):
    with pytest.raises(McpError) as caught:
        await call
    return caught.value.code


async def test_the_command_serves_stdio_and_starts_its_backend_as_configured(
    write, tmp_path, connect
):
    (tmp_path / "work").mkdir()
    entry = {**BACKEND, "env": {"GREETING": "${GIVEN}"}, "cwd": "work"}
    entry["args"] = [*entry["args"], "a b; $(c)", 8080]
    path = write({"mcpServers": {"My Tools": entry}, "mcpipe": {"servers": {"My Tools": PATIENT}}})
    async with connect(Command(*MCPIPE, "gateway", str(path), env={"GIVEN": "привет"})) as client:
        started = json.loads((await client.call_tool("My_Tools_started")).text)
    assert started["args"] == ["a b; $(c)", "8080"]
    assert started["cwd"] == str(tmp_path / "work")
    assert started["env"]["GREETING"] == "привет" and "GIVEN" not in started["env"]
    assert not psutil.pid_exists(started["pid"])


@pytest.mark.parametrize(
    "content, flags, message",
    [
        (None, [], "No such file or directory"),
        ({"mcpipe": {"auht": {}}}, ["--http"], 'mcpipe.auht: unknown key; did you mean "auth"?'),
        ({"mcpipe": {"auth": {"tokens": {"ann": "t"}}}}, [], "mcpipe.auth: stdio carries no token"),
    ],
)
def test_a_mistake_is_one_line_on_the_command_line(write, tmp_path, content, flags, message):
    path = write(content) if content else tmp_path / "gone.json"
    done = subprocess.run(
        [*MCPIPE, "gateway", path, *flags], input="", capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith(f"Error: {path}: {message}") and done.stderr.count("\n") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.usefixtures("ordinary_exit")
def test_a_signal_on_stdio_leaves_no_backend_behind(write, number):
    deaf = {"command": "sh", "args": ["-c", "echo $$ >&2; exec sleep 100"]}
    command = [*MCPIPE, "gateway", write({"mcpServers": {"deaf": deaf}})]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as gateway:
        *_, name, pid = gateway.stderr.readline().split()
        gateway.send_signal(number)
        assert (name, gateway.wait(60), gateway.stderr.read()) == (b"deaf:", 0, b"")
    assert not psutil.pid_exists(int(pid))


async def test_a_key_in_a_backends_url_is_not_logged(write, remote, caplog):
    caplog.set_level("INFO", "mcpipe.stderr")
    path = write({"mcpServers": {"a": {"url": remote["url"] + "?key=hunter2"}}})
    async with Client(Command(*MCPIPE, "gateway", path)) as client:
        assert (await client.call_tool("a_add", ADD)).text == "5"
    assert "hunter2" not in caplog.text


async def test_headers_reach_a_remote_backend(nursery, connect):
    server = Server("mirror")

    @server.use
    async def mirror(request, call_next):
        seen.add(request.http.headers.get("x-key"))
        return await call_next(request)

    seen = set()
    url = await nursery.start(lambda task_status: serve(server, task_status))
    config = {"servers": {"m": {"url": url, "headers": {"X-Key": "${KEY}"}}}}
    async with connect(Gateway(config, environ={"KEY": "k3y"})) as client:
        await client.list_tools()
    assert seen == {"k3y"}


@pytest.mark.parametrize("per_identity", [False, True])
async def test_allow_and_deny_lists_govern_listing_and_calls(remote, connect, per_identity):
    config = {
        "mcpServers": {
            "git": {**remote, "includeTools": ["add"]},
            "git_hub": {**remote, "disabledTools": ["started"]},
            "other": remote,
        },
        "mcpipe": {
            "tools": {"allow": ["git*", "other_add"], "deny": ["*_wipe"]},
            "confirm_destructive": True,
            "servers": {"git_hub": {"per_identity": per_identity}},
        },
    }
    async with connect(Gateway(config)) as client:
        assert await names(client) == {"git_add", "git_hub_add", "other_add"}
        assert (await client.call_tool("git_hub_add", ADD)).text == "5"
        for name in ("git_started", "git_hub_started", "git_hub_wipe", "other_started"):
            assert await code_of(client.call_tool(name)) == INVALID_PARAMS
        assert (await client.read_resource("note://git/motto"))[0].text == "Keep going"


async def test_an_empty_allow_list_allows_nothing(remote):
    config = {"servers": {"a": remote}, "mcpipe": {"tools": {"allow": []}}}
    async with Client(Gateway(config)) as client:
        assert await names(client) == set()


async def test_confirmation_and_rate_limit_leave_one_audit_record_a_call(write, remote, connect):
    section = {
        "confirm_destructive": True,
        "rate_limit": {"rate": 0.001, "burst": 4},
        "audit_log": "audit.jsonl",
    }
    path = write({"mcpServers": {"a": remote}, "mcpipe": section})
    log = write('{"earlier": true}\n', "audit.jsonl")
    answers = [{"confirm": True}, None]
    options = {"identity": Identity("ann"), "on_elicit": lambda question: answers.pop(0)}
    async with connect(Gateway(path), **options) as client:
        assert (await client.call_tool("a_add", ADD)).text == "5"
        assert (await client.call_tool("a_wipe")).text == "wiped"
        assert (await client.call_tool("a_wipe")).is_error
        assert await code_of(client.call_tool("forged\nline\u2028")) == INVALID_PARAMS
        assert await code_of(client.call_tool("a_add", ADD)) == RATE_LIMITED
    earlier, *records = map(json.loads, log.read_text().splitlines())
    assert earlier == {"earlier": True} and not answers
    assert [(r["server"], r["tool"], r["outcome"]) for r in records] == [
        ("a", "a_add", "ok"),
        ("a", "a_wipe", "ok"),
        ("a", "a_wipe", "refused"),
        (None, "forged\nline\u2028", "error"),
        ("a", "a_add", "refused"),
    ]
    assert {(r["version"], r["subject"]) for r in records} == {(1, "ann")}
    assert records[1]["decision"] != records[2]["decision"]


async def test_the_audit_log_is_private_and_can_be_rotated(tmp_path):
    log = tmp_path / "audit.jsonl"
    config = {"mcpipe": {"audit_log": str(log), "resource_tools": True}}
    async with Client(Gateway(config)) as client:
        for _ in range(2):
            log.unlink()
            await client.call_tool("list_mcp_resources")
            assert json.loads(log.read_text())["tool"] == "list_mcp_resources"
    assert log.stat().st_mode & 0o077 == 0


async def test_per_identity_gives_each_caller_a_process():
    options = {"servers": {"a": {**PATIENT, "per_identity": True, "prefix": "mine"}}}
    gateway = Gateway({"mcpServers": {"a": BACKEND}, "mcpipe": options})
    async with (
        Client(gateway, identity=Identity("ann")) as ann,
        Client(gateway, identity=Identity("bob")) as bob,
    ):
        texts = [(await client.call_tool("mine_started")).text for client in (ann, bob, ann)]
    first, second, third = (json.loads(text)["pid"] for text in texts)
    assert first == third != second


async def test_tokens_and_scopes(remote, nursery, connect):
    tokens = {"ann": {"token": "${ANN}", "scopes": ["ops"]}, "bob": "bobs-token"}
    config = {
        "mcpServers": {"open": remote, "ops": remote},
        "mcpipe": {
            "auth": {"tokens": tokens},
            "servers": {"ops": {"scopes": ["ops"]}},
            "resource_tools": True,
        },
    }
    gateway = Gateway(config, environ={"ANN": "anns-token"})
    url = await nursery.start(lambda task_status: serve(gateway, task_status))
    for headers in (None, {"Authorization": "Bearer wrong"}):
        with pytest.raises(McpError, match="401"):
            async with connect(url, headers=headers):
                pass
    read = ("read_mcp_resource", {"server": "ops", "uri": "note://ops/motto"})
    async with connect(url, headers={"Authorization": "Bearer anns-token"}) as ann:
        assert (await ann.call_tool("ops_add", ADD)).text == "5"
        assert (await ann.call_tool(*read)).text == "Keep going"
    async with connect(url, headers={"Authorization": "Bearer bobs-token"}) as bob:
        assert "open_add" in await names(bob) and "ops_add" not in await names(bob)
        assert (await bob.call_tool(*read)).is_error
        assert await code_of(bob.call_tool("ops_add", ADD)) == FORBIDDEN


@pytest.mark.parametrize("kind", ["secret", "public_key_file"])
async def test_jwt(write, nursery, kind):
    claims = {"iss": "https://issuer.test", "aud": "https://gateway.test/mcp"}
    if kind == "secret":
        key, algorithm, value = jwk.OctKey.import_key("s" * 32), "HS256", "s" * 32
    else:
        key, algorithm, value = jwk.ECKey.generate_key("P-256"), "ES256", "key.pem"
        write(key.as_pem(private=False), value)
    auth = {"jwt": {"issuer": claims["iss"], "audience": claims["aud"], kind: value}}
    gateway = Gateway(write({"mcpipe": {"auth": auth, "resource_tools": True}}))
    url = await nursery.start(lambda task_status: serve(gateway, task_status))

    def bearer(**changes):
        body = {**claims, "sub": "ann", "exp": int(time.time()) + 600, **changes}
        return {"Authorization": f"Bearer {jwt.encode({'alg': algorithm}, body, key)}"}

    async with Client(url, headers=bearer()) as client:
        assert "list_mcp_resources" in await names(client)
    with pytest.raises(McpError, match="401"):
        async with Client(url, headers=bearer(aud="https://other.test")):
            pass


async def test_mounting_a_gateway_does_not_skip_its_authentication(connect):
    parent = Server("parent")
    section = {"auth": {"tokens": {"ann": "t"}}, "resource_tools": True}
    parent.mount(Gateway({"mcpipe": section}), "g")
    async with connect(parent) as client:
        assert await names(client) == set()
        assert await code_of(client.call_tool("g_list_mcp_resources")) == FORBIDDEN
    async with connect(parent, identity=Identity("ann")) as client:
        assert not (await client.call_tool("g_list_mcp_resources")).is_error


async def test_the_example(connect):
    async with connect(Command(sys.executable, str(ROOT / "examples/gateway.py"))) as client:
        assert (await client.call_tool("notes_add", {"text": "Milk"})).text == "1"
        assert "notes_clear" not in await names(client)
        read = await client.call_tool(
            "read_mcp_resource", {"server": "notes", "uri": "notes://all"}
        )
        assert read.text == "Milk"
        assert (await client.call_tool("whoami")).text == "anonymous"
