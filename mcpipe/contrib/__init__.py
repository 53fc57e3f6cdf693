"""Bulk calls, and handlers as the methods of a class."""

from mcpipe.contrib.bulk import BulkResult, call_tool_bulk, call_tools_bulk
from mcpipe.contrib.bulk_tools import add_bulk_tools
from mcpipe.contrib.mixin import Mixin, prompt, resource, tool

__all__ = [
    "BulkResult",
    "Mixin",
    "add_bulk_tools",
    "call_tool_bulk",
    "call_tools_bulk",
    "prompt",
    "resource",
    "tool",
]
