"""Ready middleware, one to a file. Each works on every transport and both eras."""

from mcpipe.middleware.audit_log import AuditLog
from mcpipe.middleware.cache import Cache
from mcpipe.middleware.concurrency_limit import ConcurrencyLimit
from mcpipe.middleware.error_mapping import ErrorMapping
from mcpipe.middleware.gate import Allow, Confirm, Deny, Gate, confirm_destructive
from mcpipe.middleware.hooks import Hooks
from mcpipe.middleware.logs import Logging
from mcpipe.middleware.metrics import Metrics
from mcpipe.middleware.on_call import CallEvent, OnCall
from mcpipe.middleware.rate_limit import RateLimit
from mcpipe.middleware.recovery import Recovery
from mcpipe.middleware.retry import Retry
from mcpipe.middleware.timeout import Timeout
from mcpipe.middleware.timing import Timing
from mcpipe.middleware.tracing import Tracing

__all__ = [
    "Allow",
    "AuditLog",
    "Cache",
    "CallEvent",
    "ConcurrencyLimit",
    "Confirm",
    "Deny",
    "ErrorMapping",
    "Gate",
    "Hooks",
    "Logging",
    "Metrics",
    "OnCall",
    "RateLimit",
    "Recovery",
    "Retry",
    "Timeout",
    "Timing",
    "Tracing",
    "confirm_destructive",
]
