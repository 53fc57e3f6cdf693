"""A connection to Redis that is watched, and made anew whenever it fails.

coredis lets a subscription end in silence, hangs on a frozen server, and loses a pooled connection
to each cancelled read. So every call has a deadline, one that fails drops the whole client, and an
echo through our own channel proves that messages still arrive.
"""

import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from mcpipe.pipeline import failures
from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.tasks import background

try:
    import coredis
    from coredis.retry import NoRetryPolicy
except ImportError as error:
    raise ImportError("Redis needs the extra mcpipe[redis]") from error

T = TypeVar("T")

_CALL_SECONDS = 1
_CONNECT_SECONDS = 3
_ECHO_SECONDS = 2
_RETRY_SECONDS = 0.25
_ECHO = "echo"


class Link:
    def __init__(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("redis", "rediss", "unix"):
            raise ValueError("A Redis URL starts with redis://, rediss:// or unix://")
        self._url = url
        self.shown = parts.netloc.rpartition("@")[2] or parts.path  # Without the password.
        self.problem: str | None = None
        self.client: Any = None
        self._scope = trio.CancelScope()

    async def call(self, command: Callable[[Any], Awaitable[T]]) -> T:
        """Run `command(client)`, or raise ConnectionError: at once while Redis is down."""
        if (client := self.client) is None:
            raise ConnectionError("Redis is out of reach")
        try:
            with trio.fail_after(_CALL_SECONDS, shield=True):
                return await command(client)
        except Exception as error:
            if self.client is client:
                self._down(error)
                self._scope.cancel()
            raise ConnectionError("Redis is out of reach") from error

    async def run(
        self,
        channels: list[str],
        receive: Callable[[str], None],
        greet: Callable[[Any], Awaitable[None]],
        tried: trio.Event,
    ) -> None:
        """Stay subscribed to `channels`, of which the first is ours alone."""
        while True:
            try:
                with trio.move_on_after(_CONNECT_SECONDS) as self._scope:
                    await self._stay_connected(channels, receive, greet, tried)
                self._down(TimeoutError("no answer in time"))
            except failures.FAILURES as error:
                # Cancelled, coredis fails to clean up and raises that too. So raise it afresh.
                await trio.lowlevel.checkpoint_if_cancelled()
                self._down(error)
            finally:
                self.client = None
            tried.set()
            await trio.sleep(_RETRY_SECONDS)

    def _down(self, error: BaseException) -> None:
        self.client = None
        if self.problem is None:
            cause = next(failures.leaves(error))
            self.problem = str(cause) or type(cause).__name__
            logger.warning("Redis at %s is out of reach: %s", self.shown, self.problem)

    async def _stay_connected(
        self,
        channels: list[str],
        receive: Callable[[str], None],
        greet: Callable[[Any], Awaitable[None]],
        tried: trio.Event,
    ) -> None:
        once = NoRetryPolicy()
        client = coredis.Redis.from_url(self._url, decode_responses=True, retry_policy=once)
        subscription = client.pubsub(channels=channels, retry_policy=once)
        async with client, subscription, background() as nursery:
            await greet(client)
            if self.problem:
                logger.warning("Redis at %s is back", self.shown)
            self.client, self.problem = client, None
            tried.set()
            nursery.start_soon(self._echo, client, channels[0])
            async for message in subscription:
                self._scope.relative_deadline = 3 * _ECHO_SECONDS
                if message["type"] == "message" and message["data"] != _ECHO:
                    receive(str(message["data"]))

    async def _echo(self, client: Any, channel: str) -> None:
        while True:
            await client.publish(channel, _ECHO)
            await trio.sleep(_ECHO_SECONDS)
