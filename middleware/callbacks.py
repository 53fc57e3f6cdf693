"""Calling a user's observer, which must never affect the request that it observes."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from mcpipe.pipeline.failures import FAILURES, is_interruption, logger

_SECONDS = 5


def begin(callback: Callable[..., Any], *args: Any) -> Awaitable[None] | None:
    """Call a sync or async callback. Await what this returns, unless that is None."""
    try:
        result = callback(*args)
    except (Exception, SystemExit):
        logger.exception("The callback %r failed", callback)
        return None
    return _finish(callback, result) if result is not None and inspect.isawaitable(result) else None


async def _finish(callback: Callable[..., Any], rest: Awaitable[Any]) -> None:
    with trio.move_on_after(_SECONDS, shield=True):  # A cancelled call is reported too.
        try:
            await rest
        except FAILURES as error:
            if is_interruption(error):
                raise
            logger.exception("The callback %r failed", callback)
        return
    logger.error("The callback %r took over %d s and was cancelled", callback, _SECONDS)
