"""Run these with `pytest` in this folder."""

import functools
import http.server
import json
import threading

import helpdesk
import pytest

from mcpipe import Identity, McpError
from mcpipe.auth import BearerAuth, StaticTokens
from mcpipe.errors import HttpStatusError

ADMIN = Identity("ada", scopes={"tickets", "tickets:admin"})
STAFF = Identity("sam", scopes={"tickets"})


@pytest.fixture
def server(tmp_path):
    """The helpdesk, with a folder of files for its status API."""
    (tmp_path / "services").mkdir()
    (tmp_path / "services" / "mail.json").write_text('{"up": true}')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as api:
        threading.Thread(target=api.serve_forever, args=(0.01,)).start()
        yield helpdesk.build(tmp_path, f"http://127.0.0.1:{api.server_port}")
        api.shutdown()


async def test_all_three_parts_answer(mcp_client, server):
    async with mcp_client(server, identity=STAFF) as client:
        await client.call_tool("tickets_file", {"title": "No tea"})
        found = await client.call_tool("tickets_search", {"text": "tea"})
        assert found.structured_content["result"] == [{"id": 1, "title": "No tea", "author": "sam"}]
        status = await client.call_tool("status_of_service", {"name": "mail.json"})
        assert status.structured_content == {"up": True}
        assert "sign in" in (await client.call_tool("handbook_look_up", {"topic": "vpn"})).text


async def test_deleting_is_confirmed_and_audited(mcp_client, server, tmp_path):
    async with mcp_client(server, identity=ADMIN, answers=[False, True]) as client:
        await client.call_tool("tickets_file", {"title": "No tea"})
        assert "declined" in (await client.call_tool("tickets_delete", {"id": 1})).text
        assert (await client.call_tool("tickets_delete", {"id": 1})).text == "Deleted ticket 1"
    records = map(json.loads, (tmp_path / "audit.jsonl").read_text().splitlines())
    assert [record["decision"] for record in records] == ["allow", "declined", "confirmed"]


async def test_a_token_decides_what_is_allowed(mcp_client, server):
    app = server.asgi(auth=BearerAuth(StaticTokens({"sams-token": STAFF})))
    async with mcp_client(app, headers={"Authorization": "Bearer sams-token"}) as client:
        assert "tickets_delete" not in [tool.name for tool in await client.list_tools()]
        with pytest.raises(McpError, match="Insufficient scope"):
            await client.call_tool("tickets_delete", {"id": 1})
    with pytest.raises(HttpStatusError, match="401"):
        async with mcp_client(app):
            pass
