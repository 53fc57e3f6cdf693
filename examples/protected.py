"""A protected server: tokens, scopes, confirmation and an audit log.

    export READER_TOKEN=$(openssl rand -hex 16) ADMIN_TOKEN=$(openssl rand -hex 16)
    mcpipe run examples/protected.py --http

Each tool call adds a line to `audit.jsonl`. For OAuth, put
`JWTVerifier(issuer=..., audience=...)` in the place of `StaticTokens`.
"""

import os

from mcpipe import Identity, Server
from mcpipe.auth import BearerAuth, StaticTokens
from mcpipe.middleware import AuditLog, ErrorMapping, Gate, OnCall, RateLimit, confirm_destructive

records = {"1": "Ada", "2": "Grace"}

server = Server("records", implied_scopes=lambda granted: {"read"} if "admin" in granted else ())
server.use(
    OnCall(AuditLog("audit.jsonl")),  # Outermost, so that it records refusals too.
    RateLimit(rate=10, burst=20),
    ErrorMapping({KeyError: "No such record"}),
    Gate(confirm_destructive),
)


@server.tool(read_only=True, scopes={"read"})
async def look_up(key: str) -> str:
    """Return a record."""
    return records[key]


@server.tool(destructive=True, scopes={"admin"})
async def delete(key: str) -> str:
    """Delete a record for good."""
    return f"Deleted {records.pop(key)}"


tokens = {
    os.environ["READER_TOKEN"]: Identity("reader", scopes={"read"}),
    os.environ["ADMIN_TOKEN"]: Identity("admin", scopes={"admin"}),
}
app = server.asgi(auth=BearerAuth(StaticTokens(tokens)))
