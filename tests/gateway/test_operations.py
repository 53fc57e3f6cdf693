"""Toolsets, readiness, metrics, traces and --check, as a gateway's file asks for them."""

import http.server
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from mcpipe import Client, Identity, McpError, errors
from mcpipe.gateway import ConfigError, Gateway
from mcpipe.testing import http_client
from tests.cluster.conftest import until
from tests.gateway.conftest import BACKEND
from tests.gateway.test_reloading import bearer, config, tokens
from tests.helpers import refused, tool_names
from tests.processes import MCPIPE
from tests.wire import message

OWN_NAMES = ["started", "add", "wipe"]


async def test_each_backend_has_a_path_without_its_prefix_behind_the_same_checks(write, connect):
    section = {
        "server_paths": True,
        "tool_search": True,
        "tools": {"deny": ["git_wipe"]},
        "audit_log": "audit.jsonl",
        "options": {"bare": {"prefix": ""}},
    }
    path = write(config(dict.fromkeys(("git", "git_hub", "bare"), BACKEND), **section))
    app = Gateway(path).asgi()
    async with (
        connect(app, path="/mcp/git") as git,
        connect(app, path="/mcp/git_hub") as hub,
        connect(app, path="/mcp/bare") as bare,
    ):
        assert await tool_names(git) == ["started", "add"]
        assert await tool_names(hub) == await tool_names(bare) == OWN_NAMES
        assert (await git.read_resource("note://motto"))[0].text == "Keep going"
        assert (await hub.call_tool("wipe")).text == "wiped"
        for name in ("wipe", "hub_wipe"):
            with pytest.raises(McpError, match="Unknown tool"):
                await git.call_tool(name)
    records = path.with_name("audit.jsonl").read_text().splitlines()
    assert ['"git_hub_wipe"' in records[0], len(records)] == [True, 3]


async def test_a_toolset_selects_servers_and_may_have_its_own_search_and_scopes(write):
    toolsets = {
        "read": {"servers": ["a"], "exclude": ["a_wipe"], "instructions": "Only look."},
        "admin": {"scopes": ["admin"], "tool_search": True, "servers": ["My B"]},
    }
    section = {"auth": tokens(ann=["admin"], bob=[]), "toolsets": toolsets, "tool_search": True}
    gateway = Gateway(write(config({"a": BACKEND, "My B": BACKEND}, **section)))
    app = gateway.asgi()
    async with Client(app, path="/mcp/read", headers=bearer("bob")) as client:
        assert await tool_names(client) == ["a_started", "a_add"]
        assert [each.uri for each in await client.list_resources()] == ["note://a/motto"]
        assert client.instructions == "Only look."
    async with Client(app, path="/mcp/admin", headers=bearer("ann")) as client:
        found = (await client.call_tool("search_tools", {"query": "wipe"})).structured_content
        assert [tool["name"] for tool in found["tools"]] == ["My_B_wipe"]
        assert (await client.call_tool("call_tool", {"name": "My_B_wipe"})).text == "wiped"
    async with Client(gateway.catalogue.toolsets["admin"], identity=Identity("bob")) as client:
        with refused(errors.FORBIDDEN):
            await client.call_tool("call_tool", {"name": "My_B_wipe"})


async def test_a_reload_adds_changes_and_removes_toolsets(write, caplog):
    gateway = Gateway(write(config(toolsets={"one": {"include": ["a_add"]}, "two": {}})))
    app = gateway.asgi()
    async with Client(app, path="/mcp/one") as one:
        assert await tool_names(one) == ["a_add"]
        toolsets = {"one": {"servers": ["b"], "tool_search": True}}
        write(config({"a": BACKEND, "b": BACKEND}, toolsets=toolsets, server_paths=True))
        await gateway.reload()
        assert (await one.call_tool("call_tool", {"name": "b_wipe"})).text == "wiped"
        async with Client(app, path="/mcp/b") as b, http_client(app) as http:
            assert await tool_names(b) == OWN_NAMES
            assert (await http.post("/mcp/two", json=message("ping", id=1))).status_code == 404
    assert not [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({"toolsets": {"a b": {}}}, "1 to 64 letters"),
        ({"toolsets": {"a": {}}, "server_paths": True}, "a server has this path"),
        ({"toolsets": {"x": {"servers": ["aa"]}}}, 'did you mean "a"'),
        ({"toolsets": {"x": {"scopes": ["x"]}}}, 'needs "auth"'),
        ({"toolsets": {"x": {"deny": []}}}, "unknown key"),
        ({"metrics": True}, "say who may read it"),
        ({"status": {}}, "say who may read it"),
        ({"status": {"scopes": ["ops"]}}, 'needs "auth"'),
        ({"ready": ["b"]}, "no enabled server has this name"),
        ({"tracing": {"endpoint": "collector:4318"}}, "URL of a collector"),
    ],
)
def test_a_mistake_is_named(section, problem):
    with pytest.raises(ConfigError, match=problem):
        Gateway(config(**section))


@pytest.mark.parametrize(("needed", "status"), [(["a"], 200), (["a", "broken"], 503), (True, 503)])
async def test_readiness_depends_on_the_named_backends(needed, status):
    servers = {"a": BACKEND, "broken": {"command": "no-such-program-here"}}
    app = Gateway(config(servers, ready=needed)).asgi()
    async with http_client(app) as http, Client(app) as client:
        await client.list_tools()
        assert (await http.get("/readyz")).status_code == status


async def test_one_callers_failed_connection_does_not_make_the_gateway_unready():
    servers, options = {"a": {"command": "no-such-program-here"}}, {"a": {"per_identity": True}}
    app = Gateway(config(servers, ready=True, options=options)).asgi()
    async with http_client(app) as http, Client(app) as client:
        assert await client.list_tools() == []
        assert (await http.get("/readyz")).status_code == 200


async def test_metrics_count_what_the_checks_refuse_and_outlast_a_reload(write):
    section = {"auth": tokens(ann=[], ops=["ops"]), "metrics": {"scopes": ["ops"]}}
    gateway = Gateway(write(config(**section, rate_limit={"rate": 0.001, "burst": 1})))
    app = gateway.asgi()
    async with http_client(app) as http, Client(app, headers=bearer("ann")) as client:
        await client.call_tool("a_wipe")
        with refused(errors.RATE_LIMITED):
            await client.call_tool("a_wipe")
        write(config(**section))
        await gateway.reload()
        assert (await http.get("/metrics", headers=bearer("ann"))).status_code == 403
        lines = (await http.get("/metrics", headers=bearer("ops"))).text.splitlines()
    for outcome in ("ok", "refused"):
        assert (
            f'mcp_requests_total{{method="tools/call",name="a_wipe",outcome="{outcome}"}} 1'
            in lines
        )
    assert 'mcp_backend_tools{worker="0",backend="a"} 3' in lines


async def test_spans_reach_a_collector():
    received = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            received.append(
                (self.path, self.headers["x-key"], ExportTraceServiceRequest.FromString(body))
            )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        tracing = {
            "endpoint": f"http://127.0.0.1:{collector.server_port}",
            "headers": {"x-key": "k"},
        }
        async with Client(Gateway(config(name="front", tracing=tracing))) as client:
            await client.call_tool("a_wipe")
        await until(lambda: received)
        collector.shutdown()
    assert {each[:2] for each in received} == {("/v1/traces", "k")}
    batches = [batch for *_, request in received for batch in request.resource_spans]
    assert "tools/call a_wipe" in [
        span.name for each in batches for span in each.scope_spans[0].spans
    ]
    assert {each.key: each.value.string_value for each in batches[0].resource.attributes}[
        "service.name"
    ] == "front"


def check(path):
    return subprocess.run([*MCPIPE, "gateway", path, "--check"], capture_output=True, text=True)


@pytest.mark.usefixtures("ordinary_exit")
def test_check_starts_nothing_makes_no_file_and_shows_no_secret(write, tmp_path):
    marker = {
        "command": sys.executable,
        "args": ["-c", "open('ran', 'w')", "--token", "s3cr3t-arg"],
    }
    servers = {"a": marker, "web": {"url": "https://ann:s3cr3t-url@mcp.example/mcp?key=s3cr3t"}}
    section = {
        "auth": {"tokens": {"ann": "s3cr3t-token"}},
        "audit_log": "audit.jsonl",
        "store": "state.db",
        "metrics": {"token": "s3cr3t-scraper"},
        "toolsets": {"team": {"servers": ["web"]}},
        "options": {"web": {"scopes": ["web"]}},
    }
    shown = check(write(config(servers, **section)))
    assert (shown.returncode, shown.stderr) == (0, "")
    assert [each.name for each in tmp_path.iterdir()] == ["mcp.json"]
    assert "s3cr3t" not in shown.stdout
    for line in (
        "  web (web_*): https://mcp.example/mcp",
        "  /mcp/team: servers: web",
        "  /metrics: needs its token",
        "  auth: tokens",
        "  audit_log: audit.jsonl",
    ):
        assert line in shown.stdout.splitlines()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (config({"a": {"command": "no-such-program-here"}}), "'no-such-program-here' is not found"),
        (config({"a": BACKEND, "b": {"url": "${UNSET}"}}), "UNSET"),
        (config(audit_log="no/folder/audit.jsonl"), "cannot be written"),
    ],
)
def test_check_fails_on_what_would_not_be_served(write, content, problem):
    shown = check(write(content))
    assert shown.returncode == 1
    assert problem in shown.stderr
