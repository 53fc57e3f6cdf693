"""Who is calling: what `server.asgi(auth=...)` takes."""

from mcpipe.auth.bearer import BearerAuth, StaticTokens, TokenVerifier
from mcpipe.auth.errors import AuthError
from mcpipe.auth.jwt import JWTVerifier

__all__ = ["AuthError", "BearerAuth", "JWTVerifier", "StaticTokens", "TokenVerifier"]
