"""A server as an ASGI app: its lifespan, its path, and the checks before every request."""

import contextlib
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, TypedDict, Unpack

from mcpipe.edge.endpoint import open_endpoint
from mcpipe.edge.settings import Settings
from mcpipe.pipeline import failures
from mcpipe.pipeline.lifespan import Lifespan
from mcpipe.pipeline.tasks import background
from mcpipe.protocol.errors import INTERNAL_ERROR
from mcpipe.routing.router import Service
from mcpipe.transports import streamable
from mcpipe.transports.http_auth import Authenticate, Doorkeeper, WriteChallenge
from mcpipe.transports.http_io import (
    Disconnected,
    HttpError,
    HttpIO,
    Receive,
    Scope,
    Send,
    read_request,
    refusal,
)
from mcpipe.transports.http_origin import OriginCheck
from mcpipe.transports.http_post import Site
from mcpipe.transports.session_store import SessionStore
from mcpipe.transports.sessions import Sessions


class AppOptions(TypedDict, total=False):
    path: str | None
    auth: Authenticate | None
    challenge: WriteChallenge | None
    allowed_hosts: Iterable[str]
    allowed_origins: Iterable[str]
    sessions: SessionStore | None
    stateless: bool
    session_id: str | None


class App:
    """What `Server.asgi()` returns."""

    def __init__(self, service: Service, settings: Settings, **options: Unpack[AppOptions]) -> None:
        if unknown := options.keys() - AppOptions.__annotations__.keys():
            raise TypeError(f"asgi() has no option {min(unknown)!r}")
        if options.get("stateless") and options.get("sessions"):
            raise ValueError("A stateless app has no sessions; give stateless= or sessions=")
        if options.get("session_id") and not options.get("stateless"):
            raise ValueError("A fixed session_id needs stateless=True")
        self.service = service
        self.settings = settings
        self.options = options
        path = options.get("path", "/mcp")
        self.path = path if path is None else "/" + path.strip("/")
        self._doorkeeper = Doorkeeper(
            options.get("auth"), options.get("challenge"), service.catalogue.policy
        )
        self._origins = OriginCheck(
            options.get("allowed_hosts", ()), options.get("allowed_origins", ())
        )
        self._life = Lifespan(service.name, self._running, 2 * settings.limits.drain_timeout)
        self._retained = False

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[Site]:
        async with open_endpoint(self.service, self.settings) as endpoint, background() as nursery:
            sessions = None
            if not self.options.get("stateless"):
                sessions = Sessions(self.options.get("sessions") or SessionStore(), endpoint.hub)
                nursery.start_soon(sessions.expire_idle)
            fixed_id = self.options.get("session_id")
            yield Site(endpoint, nursery, self._doorkeeper, sessions, fixed_id)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._http(HttpIO(read_request(scope), receive, send))
        elif scope["type"] == "lifespan":
            await self._lifespan(receive, send)
        else:
            await send({"type": "websocket.close"})

    async def _site(self) -> Site:
        if not self._life.running:
            if not self._retained:  # A host that sends no lifespan events: start on first use.
                self._retained = True
                self._life.retain()
            await self._life.started()
        site: Site = self._life.value
        return site

    async def _http(self, io: HttpIO) -> None:
        try:
            if document := self._doorkeeper.document(io.request):
                await io.respond(200, document, [(b"access-control-allow-origin", b"*")])
            elif self._is_endpoint(io.request.scope):
                self._origins.check(io.request)
                identity = await self._doorkeeper.identify(io.request)
                await streamable.serve(await self._site(), io, identity)
            else:
                raise refusal(404, f"Not found: the MCP endpoint is {self.path}")
        except HttpError as error:
            await io.respond(error.status, error.body, error.headers)
        except Disconnected:
            pass
        except Exception as error:
            masked, _ = failures.mask(error, "the HTTP transport", expose=False)
            if not io.started:
                await io.respond(500, refusal(500, masked.message, INTERNAL_ERROR).body)

    def _is_endpoint(self, scope: Mapping[str, Any]) -> bool:
        """Mounted in another app, the mount point is the endpoint too."""
        path, root = scope["path"], scope.get("root_path", "")
        if path == self.path or self.path is None:
            return True
        below = path.removeprefix(root).rstrip("/")
        return below == self.path.rstrip("/") or (bool(root) and not below)

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        if "hypercorn.trio.run" in sys.modules:
            from mcpipe.transports import hypercorn_guard

            hypercorn_guard.install()
        phase = "startup"
        try:
            async with self._life:
                await send({"type": "lifespan.startup.complete"})
                phase = "shutdown"
                await receive()
        except Exception as error:
            failures.logger.error("The %s of %r failed", phase, self.service.name, exc_info=error)
            await send({"type": f"lifespan.{phase}.failed", "message": repr(error)})
        else:
            await send({"type": "lifespan.shutdown.complete"})
