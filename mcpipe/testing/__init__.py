"""Helpers for testing servers and middleware. They need no socket, and suit any test runner."""

from mcpipe.testing.alone import ScriptedHandler, tool_request
from mcpipe.testing.client import TestClient
from mcpipe.testing.http import http_client

__all__ = ["ScriptedHandler", "TestClient", "http_client", "tool_request"]
