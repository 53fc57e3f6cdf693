"""What the client's HTTP and WebSocket transports share: requests, and the names of failures."""

import contextlib
import http
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

import httpx2
import trio

from mcpipe.client.errors import ConnectionFailed, HttpStatusError, ProtocolError
from mcpipe.pipeline.network import is_loopback
from mcpipe.protocol import jsonrpc
from mcpipe.protocol.errors import one_line
from mcpipe.protocol.jsonrpc import Reply

JSON = "application/json"
EVENTS = "text/event-stream"

_CONNECT_SECONDS = 30
_MAX_REDIRECTS = 3


class Unreachable(ConnectionFailed):
    """No connection was made, so nothing was sent."""


class Web:
    """Requests to one origin. A redirect is followed only within it, so no credential leaves it."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str] | None,
        auth: Any,
        ssl_context: ssl.SSLContext | None,
        max_bytes: int,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        self.url = httpx2.URL("http" + url[2:] if url[:2].lower() == "ws" else url)
        self.max_bytes = max_bytes
        self._shown = f"{self.url.netloc.decode()}{self.url.path}"  # A query may hold a secret.
        # Servers close an idle connection after 5 s, and a call sent at that moment would be lost.
        pool = httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=4)
        verify = ssl_context or True
        if transport is None and is_loopback(self.url.host):  # Giving one turns HTTP_PROXY off.
            transport = httpx2.AsyncHTTPTransport(verify=verify, limits=pool)
        self._client = httpx2.AsyncClient(
            headers=headers,
            auth=auth,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            verify=verify,
            limits=pool,
            transport=transport,
        )

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self._client.aclose()

    def owns(self, url: httpx2.URL) -> bool:
        return (url.scheme, url.netloc) == (self.url.scheme, self.url.netloc)

    @contextlib.asynccontextmanager
    async def exchange(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: httpx2.URL | None = None,
    ) -> AsyncIterator[httpx2.Response]:
        if self._client.is_closed:
            raise ConnectionFailed("The client is closed")
        url = url or self.url
        try:
            for left in reversed(range(_MAX_REDIRECTS + 1)):
                async with self._client.stream(method, url, headers=headers, content=body) as reply:
                    onward = reply.next_request if reply.status_code in (307, 308) else None
                    if not (left and onward and self.owns(url := onward.url)):
                        yield reply
                        return
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise Unreachable(f"Cannot connect to {self._shown}: {_cause(error)}") from error
        except httpx2.SSEError as error:
            raise ProtocolError(f"{error} (max_message_bytes)") from error
        except httpx2.HTTPError as error:
            problem = f"The connection to {self._shown} broke: {_cause(error)}"
            raise ConnectionFailed(problem) from error

    async def body(self, response: httpx2.Response) -> bytes:
        data = bytearray()
        async with contextlib.aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                data += chunk
                if len(data) > self.max_bytes:
                    problem = f"The reply is larger than {self.max_bytes} bytes (max_message_bytes)"
                    raise ProtocolError(problem)
        return bytes(data)

    def events(
        self, response: httpx2.Response
    ) -> contextlib.aclosing[AsyncGenerator[httpx2.ServerSentEvent, None]]:
        source: Any = httpx2.EventSource(response, self.max_bytes)
        return contextlib.aclosing(aiter(source))

    def refusal(self, response: httpx2.Response, body: bytes = b"") -> HttpStatusError:
        status = response.status_code
        phrase = next((each.phrase for each in http.HTTPStatus if each == status), "")
        message = f"{self._shown} answered {status} {phrase}".rstrip()
        said = jsonrpc.parse(body, 128, 1)
        if isinstance(said, Reply) and isinstance(said.outcome, Exception):
            message += f": {one_line(said.outcome.message)}"
        elif response.has_redirect_location:
            message += f", to {one_line(response.headers['location'])}"
        return HttpStatusError(message, status, response.headers.get("www-authenticate"))


def media_type(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()


def _cause(error: Exception) -> str:
    """The library's message about a header that it cannot send would quote the header's value."""
    if isinstance(error, httpx2.LocalProtocolError):
        return "a header's name or value is not valid"
    return str(error) or type(error).__name__
