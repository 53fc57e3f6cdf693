"""A FastAPI app, and an MCP server made from its document.

uvicorn examples.openapi_api:api --port 8001
python examples/openapi_api.py http://127.0.0.1:8001
"""

import sys

import trio
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from mcpipe import Client
from mcpipe.openapi import Rule, from_openapi

api = FastAPI(title="Notes")


class Note(BaseModel):
    title: str
    text: str


NOTES: dict[str, Note] = {}


@api.post("/notes", operation_id="add_note")
def add_note(note: Note) -> Note:
    NOTES[note.title] = note
    return note


@api.get("/notes/{title}", operation_id="note")
def get_note(title: str) -> Note:
    if title not in NOTES:
        raise HTTPException(404, "No such note")
    return NOTES[title]


@api.delete("/notes", tags=["admin"])
def clear() -> None:
    NOTES.clear()


async def main(url: str) -> None:
    rules = [Rule("exclude", tag="admin"), Rule("template", method="GET")]
    server = from_openapi(f"{url}/openapi.json", rules=rules)
    async with Client(server) as client:
        print([tool.name for tool in await client.list_tools()])
        await client.call_tool("add_note", {"title": "milk", "text": "Buy two"})
        [note] = await client.read_resource("openapi://notes/milk")
        print(note.text)


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8001")
