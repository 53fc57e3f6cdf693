"""The secret that replicas agree on through Redis, where none is configured."""

from typing import Any

import trio

from mcpipe.edge.seal import Seal
from mcpipe.pipeline.failures import logger
from mcpipe.redis.connection import ECHO

_POLLS, _POLL_SECONDS = 10, 0.05


class SharedSecret:
    """Keeps `seal.fallback` equal to a key that Redis may evict, or lose in a restart."""

    def __init__(self, seal: Seal, key: str, channel_of_all: str) -> None:
        self._seal = seal
        self._key = key
        self._channel = channel_of_all
        self._has_joined = False

    async def agree(self, redis: Any) -> None:
        """Adopt the secret that Redis holds. If it holds none, store ours."""
        stored = await redis.get(self._key)
        if stored is None and not self._has_joined:
            stored = await self._ask_the_others(redis)
        if stored is None:
            was_ours = await redis.setnx(self._key, self._seal.fallback.hex())
            stored = await redis.get(self._key)
            if stored is not None and was_ours and self._has_joined:
                logger.warning("Redis had lost the replicas' secret, and it was put back")
        if stored is None:
            raise ConnectionError("it evicts the replicas' secret at once: set MCPIPE_SECRET")
        secret = bytes.fromhex(stored)
        if self._has_joined and secret != self._seal.fallback:
            logger.error(
                "The replicas' secret in Redis was replaced, so earlier sessions and open "
                "questions are no longer valid. Set MCPIPE_SECRET to prevent this."
            )
        self._seal.fallback, self._has_joined = secret, True

    async def _ask_the_others(self, redis: Any) -> Any:
        """A new secret would end the sessions of running replicas, so let them restore theirs."""
        if await redis.publish(self._channel, ECHO) > 1:  # One of the listeners is this replica.
            for _ in range(_POLLS):
                await trio.sleep(_POLL_SECONDS)
                if stored := await redis.get(self._key):
                    return stored
        return None
