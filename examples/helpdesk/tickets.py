"""Tickets in SQLite. Plain functions run in worker threads, so each opens its own connection."""

import contextlib
import sqlite3
from typing import Annotated

import attrs

from mcpipe import Context, Field, Server, ToolError


@attrs.frozen
class Ticket:
    id: int
    title: str
    author: str


def build(database):
    @contextlib.contextmanager
    def transaction():
        with contextlib.closing(sqlite3.connect(database)) as connection, connection:
            yield connection

    async def create_table():
        with transaction() as db:
            db.execute("CREATE TABLE IF NOT EXISTS tickets (id INTEGER PRIMARY KEY, title, author)")
        yield

    server = Server("tickets", lifespan=create_table)

    @server.tool(destructive=False)
    def file(title: Annotated[str, Field(min_length=1, max_length=200)], ctx: Context) -> Ticket:
        """File a ticket."""
        author = ctx.identity.subject
        with transaction() as db:
            added = db.execute("INSERT INTO tickets VALUES (NULL, ?, ?)", (title, author))
            return Ticket(added.lastrowid, title, author)

    @server.tool(read_only=True)
    def search(text: str = "") -> list[Ticket]:
        """Find the newest 50 tickets whose title has this text."""
        query = "SELECT * FROM tickets WHERE instr(title, ?) ORDER BY id DESC LIMIT 50"
        with transaction() as db:
            return [Ticket(*row) for row in db.execute(query, (text,))]

    @server.tool(destructive=True, scopes={"tickets:admin"})
    def delete(id: int) -> str:
        """Delete a ticket for good."""
        with transaction() as db:
            if not db.execute("DELETE FROM tickets WHERE id = ?", (id,)).rowcount:
                raise ToolError(f"There is no ticket {id}")
        return f"Deleted ticket {id}"

    return server
