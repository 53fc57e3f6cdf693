"""Sends requests, within a time and a size, and keeps credentials at their origin."""

import base64
import contextlib
from collections.abc import AsyncIterator, Iterable

import attrs
import httpx2
import trio

from mcpipe.openapi import network
from mcpipe.protocol.errors import ToolError

MAX_REDIRECTS = 5
MAX_ERROR_BYTES = 4096
MAX_CONNECTIONS = 100


@attrs.frozen
class Reply:
    status: int
    reason: str
    content_type: str
    charset: str
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(self.charset, errors="replace")


@attrs.define
class Api:
    """Uses transports, not a client: a client shares cookies among callers, and logs each URL."""

    timeout: float
    max_response_bytes: int
    redirect_origins: frozenset[str]
    transport: httpx2.AsyncBaseTransport | None
    _pools: dict[str | None, httpx2.AsyncBaseTransport] = attrs.Factory(dict)

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            pools, self._pools = self._pools, {}
            for pool in pools.values():
                await pool.aclose()

    def _route(self, url: httpx2.URL) -> httpx2.AsyncBaseTransport:
        if self.transport is not None:
            return self.transport
        proxy = network.proxy_for(url)
        if proxy not in self._pools:
            limits = httpx2.Limits(max_connections=MAX_CONNECTIONS, max_keepalive_connections=20)
            self._pools[proxy] = httpx2.AsyncHTTPTransport(proxy=proxy, limits=limits)
        return self._pools[proxy]

    async def send(self, request: httpx2.Request, secret_query: Iterable[str]) -> Reply:
        """Return a successful reply, or raise a ToolError."""
        if request.url.userinfo:
            pair = f"{request.url.username}:{request.url.password}".encode()
            request.headers.setdefault("authorization", f"Basic {base64.b64encode(pair).decode()}")
        try:
            with trio.move_on_after(self.timeout):
                for _ in range(MAX_REDIRECTS + 1):
                    response = await self._route(request.url).handle_async_request(request)
                    async with contextlib.aclosing(response):
                        if not response.has_redirect_location:
                            return await self._read(response)
                    request = self._redirected(request, response, secret_query)
                raise ToolError(f"The API redirected more than {MAX_REDIRECTS} times")
        except httpx2.HTTPError as error:
            # The error's own text may quote a header or the URL.
            raise ToolError(f"The request to the API failed: {type(error).__name__}") from error
        raise ToolError(f"The API did not answer within the timeout of {self.timeout:g} s")

    async def _read(self, response: httpx2.Response) -> Reply:
        failed = response.status_code >= 400
        limit, data = MAX_ERROR_BYTES if failed else self.max_response_bytes, bytearray()
        async with contextlib.aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                data += chunk
                if len(data) > limit:
                    break
        reply = Reply(
            response.status_code,
            httpx2.codes.get_reason_phrase(response.status_code),
            response.headers.get("content-type", ""),
            response.encoding or "utf-8",
            bytes(data[:limit]),
        )
        if failed:
            rest = f"\n[cut at {limit} bytes]" if len(data) > limit else ""
            raise ToolError(f"HTTP {reply.status} {reply.reason}\n{reply.text}{rest}".strip())
        if len(data) > limit:
            raise ToolError(f"The API's response is larger than max_response_bytes ({limit})")
        return reply

    def _redirected(
        self, request: httpx2.Request, response: httpx2.Response, secret_query: Iterable[str]
    ) -> httpx2.Request:
        status, url = response.status_code, None
        with contextlib.suppress(httpx2.InvalidURL, ValueError):
            url = network.web_url(str(request.url.join(response.headers["location"])))
        if url is None:
            raise ToolError(f"HTTP {status}: the API redirected to something that is no HTTP URL")
        headers = httpx2.Headers(request.headers)
        if network.origin(url) == network.origin(request.url):
            for name in secret_query:
                if name in request.url.params:
                    url = url.copy_set_param(name, request.url.params[name])
        elif network.origin(url) in self.redirect_origins:
            kept = ("accept", "content-type", "user-agent")
            headers = httpx2.Headers({name: headers[name] for name in kept if name in headers})
            for name in secret_query:
                url = url.copy_remove_param(name) if name in url.params else url
        else:
            raise ToolError(
                f"HTTP {status}: the API redirected to {network.origin(url)}, "
                "which is not in redirect_origins"
            )
        if request.method != "HEAD" and (
            status == 303 or (status < 303 and request.method == "POST")
        ):
            for name in ("content-type", "content-length"):
                headers.pop(name, None)
            return httpx2.Request("GET", url, headers=headers)
        return httpx2.Request(request.method, url, headers=headers, content=request.content)
