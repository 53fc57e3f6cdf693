"""A server from an OpenAPI document."""

from mcpipe.openapi.importer import from_openapi
from mcpipe.openapi.rules import Rule

__all__ = ["Rule", "from_openapi"]
