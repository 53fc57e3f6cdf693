"""The operations of a document: what each is called, and where it is served."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urljoin

import attrs
import httpx2

from mcpipe.openapi import media, naming, swagger
from mcpipe.openapi.document import Document, field
from mcpipe.pipeline import network
from mcpipe.protocol.errors import quoted
from mcpipe.protocol.jsonrpc import Json

VARIABLE = re.compile(r"\{([^{}]*)\}")
TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
_SAFE = ("GET", "HEAD", "OPTIONS", "TRACE", "QUERY")


class NoBaseUrl(ValueError):
    """The document does not say where the API is."""


@attrs.frozen
class Operation:
    """One method of one path of the document."""

    document: Document
    method: str
    path: str
    #: The path item, whose parameters and servers its operations share.
    shared: Json
    source: Any

    def __str__(self) -> str:
        name = self.source.get("operationId") if isinstance(self.source, dict) else None
        # Some APIs have paths of several hundred characters, which differ only at the end.
        return quoted(f"{self.method} {self.path}" + (f" ({name})" if name else ""), 1000)

    @functools.cached_property
    def own(self) -> Json:
        return self.document.resolved(self.source, "an operation")

    @property
    def name(self) -> str:
        given = naming.safe(self.document.optional(self.own, "operationId", ""))
        return given or naming.safe(f"{self.method.lower()} {self.path}")

    @property
    def tags(self) -> list[str]:
        """Raises ValueError if they cannot be read, since a rule may exclude by them."""
        if isinstance(only := self.own.get("tags"), str):
            return [only] if only else []
        return [str(tag) for tag in field(self.own, "tags", list[Any]()) if tag not in ("", None)]

    @property
    def description(self) -> str:
        read = self.document.optional
        parts = [
            read(self.own, key, "").strip() or read(self.shared, key, "").strip()
            for key in ("summary", "description")
        ]
        text = "\n\n".join(dict.fromkeys(filter(None, parts))) or f"{self.method} {self.path}"
        return f"Deprecated. {text}" if self.own.get("deprecated") is True else text

    @property
    def hints(self) -> Json:
        if self.method in _SAFE:
            return {"readOnlyHint": True, "idempotentHint": True, "openWorldHint": True}
        # A POST may well destroy something, so it keeps MCP's cautious default.
        known = {"destructiveHint": True} if self.method in ("PUT", "PATCH", "DELETE") else {}
        repeatable = self.method in ("PUT", "DELETE")
        return {"readOnlyHint": False, **known, "idempotentHint": repeatable, "openWorldHint": True}

    @functools.cached_property
    def _declared(self) -> list[Json]:
        """The parameters as they are written, the operation's own replacing those of its path."""
        found = {}
        for holder in (self.shared, self.own):
            for each in self.document.optional(holder, "parameters", list[Any]()):
                with self.document.flaws.tolerated("that parameter is left out"):
                    parameter = self.document.resolved(each, "a parameter")
                    place, name = field(parameter, "in", ""), field(parameter, "name", "")
                    key = place, name.lower() if place == "header" else name
                    found[key] = parameter | {"in": place}
        return list(found.values())

    def parameters(self) -> list[Json]:
        """Some documents that call themselves OpenAPI 3 still have Swagger's parameters."""
        return [
            swagger.parameter(each) if _is_swagger(each) else each
            for each in self._declared
            if each["in"] not in swagger.BODY_PLACES
        ]

    def request_body(self) -> Json:
        if source := self.own.get("requestBody"):
            return self.document.resolved(source, "a request body")
        return swagger.request_body(self.document, self.own, self._declared)

    def successes(self) -> list[Json]:
        """The `content` of each response that is documented for success."""
        responses = [
            self.document.resolved(response, "a response")
            for status, response in field(self.own, "responses", dict[str, Any]()).items()
            if status.startswith("2") and response is not None
        ]
        if self.document.is_swagger:
            return [swagger.response_content(self.document, self.own, each) for each in responses]
        return [field(each, "content", dict[str, Any]()) for each in responses]

    @functools.cached_property
    def answers_with(self) -> str | None:
        """The best of the media types that are documented for success."""
        try:
            offered = [media.essence(kind) for content in self.successes() for kind in content]
        except ValueError:
            return None  # A call does not need its responses to be documented.
        usable = [kind for kind in offered if re.fullmatch(r"[\w.+-]+/[\w.+-]+", kind, re.ASCII)]
        return media.best(usable) if usable else None

    def server(self, variables: Mapping[str, str]) -> httpx2.URL:
        holders = (self.own, self.shared, self.document.root)
        lists = (field(holder, "servers", list[Any]()) for holder in holders)
        server = self.document.resolved(next(filter(None, lists), [{}])[0], "a server")
        if self.document.is_swagger:
            server = {"url": swagger.server_url(self.document, self.own)}
        declared = field(server, "variables", dict[str, Any]())

        def value(match: re.Match[str]) -> str:
            variable = self.document.resolved(declared.get(match[1], {}), "a server variable")
            if match[1] not in variables and "default" not in variable:
                raise NoBaseUrl(f"the server variable {quoted(match[1])} has no value")
            return variables.get(match[1], field(variable, "default", ""))

        text = VARIABLE.sub(value, field(server, "url", "/"))
        if url := network.web_url(urljoin(self.document.location, text)):
            return url
        raise NoBaseUrl(f"the server URL {quoted(text)} names no HTTP host")


def _is_swagger(parameter: Json) -> bool:
    return "type" in parameter and parameter.keys().isdisjoint({"schema", "content", "style"})


def at_path(document: Document, path: str, item: Any) -> Iterator[Operation]:
    shared = document.resolved({} if item is None else item, "a path item")
    if not path.startswith("/"):
        document.flaws.warn("the path is read as if it began with '/'")
    sent, _, fragment = path.partition("#")
    if unsent := sorted(set(VARIABLE.findall(fragment)) - set(VARIABLE.findall(sent))):
        document.flaws.warn(f"what follows '#' in a path is not sent, not even {quoted(unsent)}")
    for key, source in shared.items():
        if key.lower() in _METHODS:
            yield Operation(document, key.upper(), path, shared, source)
    for method, source in field(shared, "additionalOperations", dict[str, Any]()).items():
        if not TOKEN.fullmatch(method):
            raise ValueError(f"{quoted(method)} is not an HTTP method")
        yield Operation(document, method, path, shared, source)
