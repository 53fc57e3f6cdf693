"""mcpipe with default settings. With BENCH_MIDDLEWARE set, behind the six standard middleware."""

import logging
import os

from mcpipe import Middleware, Server


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def standard_middleware() -> list[Middleware]:
    """Log records are made and handled, and then discarded."""
    from mcpipe.middleware import ErrorMapping, Logging, OnCall, RateLimit, Recovery, Timing

    logger = logging.Logger("discarded", logging.INFO)
    logger.addHandler(logging.NullHandler())
    return [
        Logging(logger),
        Timing(),
        OnCall(lambda event: None),
        RateLimit(rate=1e9),
        Recovery(),
        ErrorMapping({KeyError: "No such record"}),
    ]


server = Server("bench", middleware=standard_middleware() if os.getenv("BENCH_MIDDLEWARE") else ())
server.add_tool(add)

if __name__ == "__main__":
    server.run()
else:
    app = server.asgi()
