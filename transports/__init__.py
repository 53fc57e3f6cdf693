"""Transports: bytes in, messages out. They know no tool and no middleware."""

from mcpipe.transports.session_store import SessionRecord, SessionStore

__all__ = ["SessionRecord", "SessionStore"]
