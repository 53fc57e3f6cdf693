"""The client that the conformance suite starts, with the scenario's name in its environment."""

import json
import os
import sys

import trio

from mcpipe import Client

SCENARIO = os.environ.get("MCP_CONFORMANCE_SCENARIO")
CONTEXT = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
EXAMPLES = {"string": "text", "number": 2, "integer": 2, "boolean": True}


def required_values(schema):
    fields = schema.get("properties", {})
    return {name: EXAMPLES.get(fields[name].get("type")) for name in schema.get("required", ())}


async def use_everything(client):
    tools = await client.list_tools() if "tools" in client.capabilities else []
    calls = [{"name": t.name, "arguments": required_values(t.input_schema)} for t in tools]
    if SCENARIO == "json-schema-2020-12-preservation":
        schema = next(tool.input_schema for tool in tools if tool.name != "json_schema_echo")
        calls = [{"name": "json_schema_echo", "arguments": {"schema": schema}}]
    elif SCENARIO in ("json-schema-ref-no-deref", "request-metadata"):
        calls = []
    for call in CONTEXT.get("toolCalls", calls):
        await client.call_tool(call["name"], call["arguments"])
    if SCENARIO == "http-standard-headers":
        for resource in await client.list_resources():
            await client.read_resource(resource.uri)
        for prompt in await client.list_prompts():
            await client.get_prompt(prompt.name)


def fill_in(question):
    form = question.requested_schema
    wanted = required_values(form)
    return {name: v for name, v in wanted.items() if "default" not in form["properties"][name]}


async def main(url):
    handlers = {"on_elicit": fill_in, "on_sample": lambda request: "text", "roots": []}
    async with Client(url, timeout=20, **handlers) as client:
        await use_everything(client)


if __name__ == "__main__":
    trio.run(main, sys.argv[-1])
