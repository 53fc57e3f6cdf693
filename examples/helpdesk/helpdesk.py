"""A helpdesk: its own tickets, an imported status API and a proxied handbook, behind one policy.

    export HELPDESK_TOKEN=$(openssl rand -hex 16) STATUS_URL=https://status.example.com
    python helpdesk.py
    mcpipe call http://127.0.0.1:8000/mcp tickets_file title="No tea" \
        -H "Authorization: Bearer $HELPDESK_TOKEN"
"""

import os
import sys
from pathlib import Path

import tickets

from mcpipe import Command, Identity, Proxy, Server
from mcpipe.auth import BearerAuth, StaticTokens
from mcpipe.middleware import (
    AuditLog,
    Gate,
    Logging,
    OnCall,
    RateLimit,
    Retry,
    Timeout,
    confirm_destructive,
)
from mcpipe.openapi import from_openapi

HERE = Path(__file__).parent


def build(folder, status_url):
    server = Server("helpdesk", version="1.0.0", instructions="Search before you file a ticket.")
    server.use(
        Logging(),
        OnCall(AuditLog(folder / "audit.jsonl")),
        RateLimit(rate=20, burst=40),
        Gate(confirm_destructive),
        Retry(),
        Timeout(20),
    )
    server.mount(tickets.build(folder / "tickets.db"), prefix="tickets", scopes={"tickets"})
    server.mount(from_openapi(HERE / "status.yaml", base_url=status_url), prefix="status")
    server.mount(Proxy(Command(sys.executable, HERE / "handbook.py")), prefix="handbook")
    return server


if __name__ == "__main__":
    admin = Identity("admin", scopes={"tickets", "tickets:admin"})
    auth = BearerAuth(StaticTokens({os.environ["HELPDESK_TOKEN"]: admin}))
    build(Path.cwd(), os.environ["STATUS_URL"]).run("http", auth=auth)
