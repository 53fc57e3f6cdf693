"""Ready middleware, one to a file. Each works on every transport and both eras."""

from mcpipe.middleware.error_mapping import ErrorMapping
from mcpipe.middleware.hooks import Hooks
from mcpipe.middleware.logs import Logging
from mcpipe.middleware.on_call import CallEvent, OnCall
from mcpipe.middleware.rate_limit import RateLimit
from mcpipe.middleware.recovery import Recovery
from mcpipe.middleware.timing import Timing

__all__ = [
    "CallEvent",
    "ErrorMapping",
    "Hooks",
    "Logging",
    "OnCall",
    "RateLimit",
    "Recovery",
    "Timing",
]
