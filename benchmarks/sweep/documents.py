"""Calls every operation of a document against a mock on loopback, and judges the requests."""

import contextlib
import json
import logging
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import h11
import trio
from jsonschema.exceptions import UnknownType

from benchmarks.sweep import checker, possible
from benchmarks.sweep.original import Original
from benchmarks.sweep.values import Values
from mcpipe import Client
from mcpipe.openapi import from_openapi, naming

CUT = "its schema is cut"
_MARKER = re.compile(r"v\d+&=\+%\?#")


class Refused(Exception):
    """The importer takes none of a document, and says why."""


class Verdict(NamedTuple):
    operation: str
    #: What is wrong with the request that has only the required arguments, or None.
    with_required: str | None
    #: The same for both that request and one with every value that the document makes possible.
    with_possible: str | None
    #: The same for both that request and one with every argument.
    with_all: str | None
    #: The importer's warnings that name the operation or its tool.
    warnings: list


class Mock:
    """Keeps each request, and answers it with 204."""

    def __init__(self):
        self.received = []

    async def serve(self, stream):
        connection, body = h11.Connection(h11.SERVER, max_incomplete_event_size=2**20), b""
        with contextlib.suppress(trio.BrokenResourceError):
            while not isinstance(event := connection.next_event(), h11.ConnectionClosed):
                if event is h11.NEED_DATA:
                    connection.receive_data(await stream.receive_some())
                elif isinstance(event, h11.Request):
                    head, body = event, b""
                elif isinstance(event, h11.Data):
                    body += event.data
                else:
                    headers = {name.decode(): value.decode() for name, value in head.headers}
                    line = head.method.decode(), head.target.decode()
                    self.received.append(checker.Received(*line, headers, body))
                    reply = connection.send(h11.Response(status_code=204, headers=[]))
                    await stream.send_all(reply + connection.send(h11.EndOfMessage()))
                    connection.start_next_cycle()


@contextlib.contextmanager
def collected_warnings():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("mcpipe").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("mcpipe").removeHandler(handler)


async def sweep(path, max_schema_bytes=None):
    """Return a verdict for each operation. No request goes to a host that the document names."""
    original, mock, verdicts = Original(path), Mock(), []
    async with trio.open_nursery() as nursery:
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, mock.serve, [listener])
        url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        with collected_warnings() as warnings:
            options = {"allow_refs": [Path(path).parent], "max_schema_bytes": max_schema_bytes}
            try:
                server = from_openapi(path, url, **options)
            except ValueError as error:
                raise Refused(error) from None
        async with Client(server) as client:
            tools, names = {tool.name: tool for tool in await client.list_tools()}, set()
            for operation in original.operations():
                label = f"{operation.method} {operation.path}"
                subject = f"({operation.method} )?{re.escape(operation.path)}"
                about = re.compile(rf"(In|Skipped) (.*, )?['\"]{subject}[ '\"]")
                said = [_shortened(each) for each in warnings if about.match(each)]
                if any(each.startswith("Skipped") for each in said):
                    verdicts.append(Verdict(label, *["it was skipped"] * 3, said))
                    continue
                given = naming.safe(str(operation.fields.get("operationId", "")))
                name = naming.unique(given or f"{operation.method.lower()} {operation.path}", names)
                names.add(name)
                if any(name in each.rpartition(": ")[2].split(", ") for each in warnings):
                    said.append(CUT)
                problems = await _problems(client, tools.get(name), mock, original, operation)
                verdicts.append(Verdict(label, *problems, said))
        nursery.cancel_scope.cancel()
    return verdicts


def _shortened(warning):
    return re.sub(r"^In .*?['\"]: ", "", warning)


async def _problems(client, tool, mock, original, operation):
    """Call with the required arguments, with all, and if that fails with all that are possible."""
    if tool is None:
        return ["it has no tool"] * 3

    async def attempt(arguments, expected=()):
        mock.received.clear()
        result = await client.call_tool(tool.name, arguments)
        if result.is_error or len(mock.received) != 1:
            return f"the call failed: {' '.join(result.text.split())[:200]}"
        return _misfit(original, operation, mock.received[0], arguments, expected)

    if problem := await attempt(Values(tool.input_schema, full=False).arguments()):
        return [f"with the required arguments, {problem}"] * 3
    arguments = Values(tool.input_schema, full=True).arguments()
    if not (with_all := await attempt(arguments, operation.parameters)):
        return [None] * 3
    with_possible = with_all
    if mock.received:
        # Where the document is too broken to reason about, the misfit stands.
        with contextlib.suppress(checker.Misfit, LookupError, TypeError, UnknownType):
            fewer = possible.arguments(original, operation, mock.received[0], arguments)
            with_possible = await attempt(*fewer)
    return [
        None,
        with_possible and f"with all possible arguments, {with_possible}",
        f"with all arguments, {with_all}",
    ]


def _misfit(original, operation, request, arguments, expected):
    """Say what is wrong with a request, which must carry the `expected` parameters."""
    try:
        absent = checker.check(original, operation, request)
    except checker.Misfit as misfit:
        return str(misfit)
    except Exception as error:
        return f"the document cannot be checked: {error!r:.200}"
    if lost := _lost(arguments, request):
        return f"the value {lost[0]!r} was not sent"
    # An empty object has no spelling in a query, so only the other values must be there.
    for each in (each for each in absent if each in expected):
        schema = original.follow(each.get("schema", each))
        if schema.get("type") == "array":
            schema = original.follow(schema.get("items", {}))
        if schema.get("type") in ("string", "integer", "number", "boolean"):
            return f"the parameter {each['name']!r} was not sent"
    return None


def _lost(arguments, request):
    raw = f"{request.target} {request.headers} {request.body.decode(errors='replace')}"
    sent = set(_MARKER.findall(f"{raw} {unquote(raw)}"))
    return [each for each in _MARKER.findall(json.dumps(arguments)) if each not in sent]
