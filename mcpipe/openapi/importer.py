"""`from_openapi`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import httpx2

from mcpipe.client.apps import FOREIGN_URL
from mcpipe.client.asgi import AsgiTransport
from mcpipe.openapi import budgets, naming, operations
from mcpipe.openapi.api import Api
from mcpipe.openapi.arguments import Arguments
from mcpipe.openapi.credentials import Credentials, CredentialSource
from mcpipe.openapi.document import Document, Place, field
from mcpipe.openapi.items import ItemFactory
from mcpipe.openapi.operations import NoBaseUrl, Operation
from mcpipe.openapi.paths import Paths
from mcpipe.openapi.requests import RequestBuilder
from mcpipe.openapi.rules import Rule
from mcpipe.openapi.shapes import Shapes
from mcpipe.pipeline import network
from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.lifespan import Lifespan
from mcpipe.protocol.errors import quoted
from mcpipe.protocol.jsonrpc import Json
from mcpipe.registry import contradictions
from mcpipe.server import Server

_OTHERWISE = Rule("tool")

MAX_OPERATIONS = 20_000


@runtime_checkable
class _DescribedApp(Protocol):
    """An ASGI app that writes its own document, as FastAPI's does."""

    def openapi(self) -> dict[str, Any]: ...
    async def __call__(self, scope: Any, receive: Any, send: Any, /) -> None: ...


def from_openapi(
    source: Mapping[str, Any] | Place | _DescribedApp,
    base_url: str | None = None,
    *,
    name: str | None = None,
    rules: Iterable[Rule] = (),
    headers: CredentialSource | None = None,
    query: CredentialSource | None = None,
    cookies: CredentialSource | None = None,
    server_variables: Mapping[str, str] | None = None,
    allow_refs: Iterable[Place] = (),
    redirect_origins: Iterable[str] = (),
    timeout: float = 30,
    max_response_bytes: int = 4 * 2**20,
    max_schema_bytes: int | None = None,
    output_schemas: bool = False,
    transport: httpx2.AsyncBaseTransport | None = None,
    **options: Any,
) -> Server:
    """Return a server with a tool for each operation of an OpenAPI 3 or Swagger 2.0 document.

    `source` is a mapping, a path or a URL, and is read before this returns. It may also be a
    FastAPI app, which then runs in this process, with its lifespan. `headers`, `query` and
    `cookies` are each a mapping, or a function of the `Request` that returns one. The remaining
    `options` are those of `Server`. Raises ValueError or OSError for a document it cannot use.
    """
    if not (timeout > 0 and max_response_bytes > 0 and (max_schema_bytes or 0) >= 0):
        raise ValueError("timeout, max_response_bytes and max_schema_bytes must be above zero")
    in_process = None
    if isinstance(source, _DescribedApp):
        if base_url is not None or transport is not None:
            raise ValueError("An app takes no base_url or transport: for those, pass app.openapi()")
        transport = in_process = AsgiTransport(source)
        source, base_url = source.openapi(), FOREIGN_URL
    base = None if base_url is None else _url("base_url", base_url)
    origins = [redirect_origins] if isinstance(redirect_origins, str) else redirect_origins
    allowed = frozenset(network.origin(_url("redirect_origins", each)) for each in origins)
    api = Api(timeout, max_response_bytes, allowed, transport)
    document = Document(source, allow_refs)
    info = document.optional(document.root, "info", dict[str, Any]())
    options.setdefault("version", document.optional(info, "version", "0.0.0"))
    options.setdefault("description", document.optional(info, "description", "") or None)
    server = Server(name or document.optional(info, "title", "") or "openapi", **options)
    # These are trio code, so they run inside the user's lifespan as a mounted server would.
    if in_process is not None:
        server.lifespan.add(
            Lifespan(server.name, in_process.running, server.settings.limits.drain_timeout)
        )
    server.lifespan.add(Lifespan(server.name, api.lifespan, server.settings.limits.drain_timeout))
    credentials = Credentials(document, server.runtime, header=headers, query=query, cookie=cookies)

    items = field(document.root, "paths", dict[str, Any]())
    chosen = list(_chosen(document, items, list(rules)))
    if len(chosen) > MAX_OPERATIONS:
        raise ValueError(f"There are more than {MAX_OPERATIONS} operations; exclude some by rule")
    budget = max_schema_bytes or budgets.equal_share(len(chosen))
    shapes, all_paths = Shapes(document), Paths(items)
    schemas = budgets.InputSchemas(shapes, document.flaws, budget)
    planned: dict[str, tuple[RequestBuilder, Rule]] = {}
    for operation, rule, url in _located(chosen, base, server_variables or {}):
        with _skipping(document, operation):
            arguments = Arguments(operation, shapes, credentials.names)
            unique = naming.unique(operation.name, planned)
            schemas.add(unique, arguments.shape)
            planned[unique] = (
                RequestBuilder(operation, arguments, url, all_paths, credentials),
                rule,
            )
    if not max_schema_bytes:
        schemas.share_the_rest()
    for unique, (requests, rule) in planned.items():
        with _skipping(document, requests.operation):
            schema = _callable(schemas.written[unique], document)
            make = ItemFactory(api, shapes, requests, unique, rule.scopes, schema, budget)
            if rule.outcome == "tool":
                server.add(make.tool(with_output=output_schemas))
            else:
                server.add(make.resource(template=rule.outcome == "template"))
    document.flaws.log()
    if schemas.cut:
        logger.warning(
            "Some nested fields of these tools are accepted but not described, to stay within "
            "max_schema_bytes (--max-schema-bytes): %s",
            ", ".join(sorted(schemas.cut)),
        )
    return server


def _located(
    chosen: list[tuple[Operation, Rule]], base: httpx2.URL | None, variables: Mapping[str, str]
) -> list[tuple[Operation, Rule, httpx2.URL]]:
    """Add each operation's base URL. If none has one, that is an error and not a warning each."""
    found, failures = [], []
    for operation, rule in chosen:
        try:
            found.append((operation, rule, base or operation.server(variables)))
        except ValueError as error:
            failures.append((operation, error))
    for operation, reason in failures:
        if not found and isinstance(reason, NoBaseUrl):
            raise ValueError(f"Give the API's address as base_url (--base-url): {reason}")
        _skip(operation, reason)
    return found


def _callable(schema: Json, document: Document) -> Json:
    """Where no arguments could fit a schema, keep only their names and descriptions."""
    if (reason := contradictions.of_arguments(schema)) is None:
        return schema
    document.flaws.warn(f"{reason}; the arguments are left for the API to check")
    properties = {
        name: {"description": each["description"]} if each and "description" in each else {}
        for name, each in schema["properties"].items()
    }
    return {key: schema[key] for key in schema if key != "$defs"} | {"properties": properties}


def _chosen(document: Document, items: Any, rules: list[Rule]) -> Iterator[tuple[Operation, Rule]]:
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"rules= takes mcpipe.openapi.Rule, not {type(rule).__name__}")
    found: list[Operation] = []
    for path, item in items.items():
        with _skipping(document, quoted(path, 1000)):
            found += () if path.startswith("x-") else operations.at_path(document, path, item)
    for operation in found:
        with _skipping(document, operation):
            rule = next((rule for rule in rules if rule.fits(operation)), _OTHERWISE)
            if rule.outcome != "exclude":
                yield operation, rule
    for number, rule in enumerate(rules, 1):
        with contextlib.suppress(ValueError):  # Tags that cannot be read had their warning above.
            if found and not any(map(rule.fits, found)):
                hint = ": path= is a * pattern, not a regular expression" * (".*" in rule.path)
                logger.warning("Rule %d (%r) fits no operation%s", number, rule.outcome, hint)


def _url(option: str, text: str) -> httpx2.URL:
    if url := network.web_url(text):
        return url
    raise ValueError(f"{option} needs an http:// or https:// URL with a host")


def _skip(what: object, reason: Exception) -> None:
    logger.warning("Skipped %s: %s", what, reason)


@contextlib.contextmanager
def _skipping(document: Document, what: object) -> Iterator[None]:
    """Name `what` in each warning, and go on without it after a ValueError."""
    try:
        with document.flaws.within(what):
            yield
    except ValueError as error:
        _skip(what, error)
