"""Serves an app over HTTP until it is told to stop, and then lets it finish."""

import asyncio
import functools
import os
import signal
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from mcpipe.pipeline.failures import leaves, logger
from mcpipe.pipeline.tasks import background
from mcpipe.transports import bridge, hosts, workers
from mcpipe.transports.asgi import App
from mcpipe.transports.hosts import Binding as Binding
from mcpipe.transports.session_store import SignedSessions

_WITHOUT_REDIS = (
    "Several workers without Redis: rate limits and change notifications are each worker's own; "
    "clients before 2026-07-28 cannot be asked questions, subscribe, set a log level, cancel a "
    "call on another worker or end a session; and a proxy cannot relay their servers' questions"
)


async def serve(
    app: App, binding: Binding, *, task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED
) -> None:
    """Serve on hypercorn's trio worker until cancelled. `task_status` gets the endpoint's URL."""
    with binding.bind() as sock:
        await _serve(app, binding, sock, "trio", trio.sleep_forever, task_status.started)


async def _serve(
    app: App,
    binding: Binding,
    sock: socket.socket,
    worker_class: str,
    stopped: Callable[[], Awaitable[object]],
    started: Callable[[str], object],
) -> None:
    async def drain_once_stopped() -> None:
        await stopped()
        app.drain()

    host = hosts.HOSTS[worker_class](app, binding)
    async with app.lifespan():  # Ours, as hosts hide the cause of a failure or serve despite it.
        sock.listen(hosts.BACKLOG)
        started(binding.url(sock) + (app.path or "/mcp"))
        await host(sock, drain_once_stopped)


def run(app: App, binding: Binding, count: int = 1, worker_class: str = "asyncio") -> None:
    """Serve until SIGTERM or SIGINT. A failure is logged, and exits with status 1."""
    if worker_class not in hosts.HOSTS or count < 1:
        raise ValueError(f"Serving takes 1 or more workers of: {', '.join(hosts.HOSTS)}")
    if count > 1 and not app.options.get("cluster"):
        logger.warning(_WITHOUT_REDIS)
        if not (app.options.get("sessions") or app.options.get("stateless")):
            app = App(app.service, app.settings, **(app.options | {"sessions": SignedSessions()}))
        app.replicated = True
    try:
        hosts.HOSTS[worker_class](app, binding)  # Finds a bad certificate before any worker does.
        sock = binding.bind()
    except (OSError, ImportError) as error:
        raise SystemExit(f"Error: {error}") from None
    with sock:
        work = functools.partial(_work, app, binding, sock, worker_class)
        status = work(None) if count == 1 else workers.supervise(count, work, sock.close)
    if status:
        raise SystemExit(1)


def _work(
    app: App, binding: Binding, sock: socket.socket, worker_class: str, lifeline: int | None
) -> int:
    """Be one worker, until a signal comes or `lifeline` is closed. Return the exit status."""
    stop, serving = trio.Event(), False
    last_resort = _exit_timer(3 * app.settings.limits.drain_timeout + 10)

    def started(url: str) -> None:
        nonlocal serving
        serving = True
        logger.info("Serving %s at %s", app.service.name, url)

    def begin_to_stop(everything: trio.CancelScope) -> None:
        if not stop.is_set():
            stop.set()
            last_resort.start()
        if not serving:
            everything.cancel()

    async def watch_lifeline(fd: int, everything: trio.CancelScope) -> None:
        await trio.lowlevel.wait_readable(fd)
        begin_to_stop(everything)

    async def watch_signals(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
        await anext(signals)
        begin_to_stop(scope)
        await anext(signals)
        scope.cancel()

    async def main() -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, workers.SIGNALS)
            async with background() as nursery:
                nursery.start_soon(watch_signals, signals, nursery.cancel_scope)
                if lifeline is not None:
                    nursery.start_soon(watch_lifeline, lifeline, nursery.cancel_scope)
                await _serve(app, binding, sock, worker_class, stop.wait, started)

    async def as_guest() -> None:
        await (await bridge.Guest.current()).run(main)

    try:
        if worker_class == "trio":
            trio.run(main)
        else:
            with asyncio.Runner(loop_factory=hosts.loop_factory(worker_class)) as loop:
                loop.run(as_guest())
    except Exception as error:
        cause = next(leaves(error))
        doing = "while serving" if serving else "to start"
        logger.error("%r failed %s: %s", app.service.name, doing, cause, exc_info=error)
        return 1 if serving else workers.CANNOT_START
    finally:
        last_resort.cancel()
    return 0


def _exit_timer(seconds: float) -> threading.Timer:
    """Against code that resists cancellation, or blocks the loop."""

    def give_up() -> None:
        logger.error("Shutdown did not finish in %g s", seconds)
        os._exit(1)

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    return timer
