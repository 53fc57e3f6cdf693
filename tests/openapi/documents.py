"""Small documents, and short ways to use them."""

from mcpipe import Client
from mcpipe.openapi import from_openapi

UNUSED = "http://127.0.0.1:1"
TEXT = {"type": "string"}


def document(path="/echo", method="post", schemas=None, **operation):
    return {
        "openapi": "3.0.3",
        "info": {"title": "Test", "version": "1"},
        "paths": {path: {method: {"operationId": "op", **operation}}},
        "components": {"schemas": schemas or {}},
    }


def parameter(name, place="query", **fields):
    return {"name": name, "in": place, **fields}


def body(schema, kind="application/json", required=True, **fields):
    return {"required": required, "content": {kind: {"schema": schema, **fields}}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def fields(**properties):
    return {"type": "object", "properties": properties}


async def tools(source, base_url=UNUSED, **options):
    async with Client(from_openapi(source, base_url, **options)) as client:
        return {tool.name: tool for tool in await client.list_tools()}


async def call(source, base_url, arguments=None, tool="op", **options):
    async with Client(from_openapi(source, base_url, **options)) as client:
        return await client.call_tool(tool, arguments)


async def sent(source, base_url, arguments=None, **options):
    """The request as `/echo` got it."""
    result = await call(source, base_url, arguments, **options)
    assert not result.is_error, result.text
    return result.structured_content
