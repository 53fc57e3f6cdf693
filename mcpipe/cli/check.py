"""`mcpipe check`."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import click

from mcpipe.cli import connecting, terminal
from mcpipe.protocol import headers
from mcpipe.protocol.types import ToolInfo
from mcpipe.registry.validation import Schema

_PORTABLE = re.compile(r"[A-Za-z0-9_-]+")
_RENAME = "rename it: name= where it is registered, or rename= where it is mounted"
_SINGLE = ("items", "additionalProperties", "not", "if", "then", "else")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "$defs", "definitions")


class Finding(NamedTuple):
    level: str
    problem: str
    fix: str


@click.command("check")
@click.argument("target")
@connecting.flags
def command(target: str, **flags: Any) -> None:
    """Find tool names and schemas that real hosts refuse. Exit with 1 on an error.

    TARGET is a file, a module, a URL or a quoted command.
    """

    async def list_tools(client: Any) -> list[ToolInfo]:
        return await client.list_tools() if "tools" in client.capabilities else []

    resolved = connecting.resolve(target)
    tools = connecting.use(resolved, list_tools, **connecting.seeing_all(resolved, flags))
    uses, levels = Counter(tool.name for tool in tools), Counter[str]()
    for tool in tools:
        for level, problem, fix in (*_of_name(tool, uses[tool.name]), *_of_schemas(tool)):
            levels[level] += 1
            click.echo(terminal.safe(f"{level}: {tool.name!r}: {problem}\n  fix: {fix}"))
    click.echo(f"tools: {len(tools)}, errors: {levels['error']}, warnings: {levels['warning']}")
    if levels["error"]:
        raise SystemExit(1)


def _of_name(tool: ToolInfo, uses: int) -> Iterator[Finding]:
    if len(tool.name) > 64:
        yield Finding("error", f"the name has {len(tool.name)} characters, over 64", _RENAME)
    if not _PORTABLE.fullmatch(tool.name):
        yield Finding("error", "the name holds more than letters, digits, '_' and '-'", _RENAME)
    if uses > 1:
        yield Finding("error", "another tool has the same name", _RENAME)
    if not tool.description:
        yield Finding("warning", "it has no description", "write a docstring or a description")


def _of_schemas(tool: ToolInfo) -> Iterator[Finding]:
    root = tool.input_schema
    if root.get("type") != "object":
        yield Finding("error", "the input schema is not an object", 'set "type": "object"')
    for keyword in ("anyOf", "oneOf", "allOf"):
        if keyword in root:
            fix = "list every property in one object, and check the combination in the handler"
            yield Finding("error", f"the input schema has {keyword} at its root", fix)
    if not isinstance(root.get("properties"), dict):
        level = "error" if "properties" in root else "warning"
        yield Finding(level, "the input schema has no properties object", 'add "properties": {}')
    for check, what in (
        (lambda: Schema(root), "input schema"),
        (lambda: headers.mirrors(root), "input schema"),
        (lambda: Schema(tool.output_schema or {}), "output schema"),
    ):
        try:
            check()
        except ValueError as error:
            yield Finding("error", f"in the {what}: {error}", "correct that part of the schema")
    for path, node in _subschemas(root, "inputSchema"):
        kinds = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
        if "array" in kinds and "items" not in node:
            yield Finding("error", f"{path} is an array with no items", 'add "items", if only {}')
        if "$ref" in node:
            fix = "inline the definition, unless the type contains itself"
            yield Finding("warning", f"{path} is a $ref, which some hosts cannot follow", fix)


def _subschemas(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(node, dict):
        return
    yield path, node
    for keyword, value in node.items():
        if keyword in _SINGLE:
            yield from _subschemas(value, f"{path}.{keyword}")
        elif keyword in _LISTS and isinstance(value, list):
            for index, child in enumerate(value):
                yield from _subschemas(child, f"{path}.{keyword}[{index}]")
        elif keyword in _MAPS and isinstance(value, dict):
            for name, child in value.items():
                yield from _subschemas(child, f"{path}.{keyword}.{name}")
