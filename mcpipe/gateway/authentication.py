"""The `auth` part of a gateway's config."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcpipe.auth import BearerAuth, JWTVerifier, StaticTokens
from mcpipe.gateway.document import Node
from mcpipe.pipeline.caller import Identity


def read_auth(node: Node, folder: Path) -> BearerAuth:
    given = node.fields(("tokens", "jwt", "resource", "authorization_servers", "scopes"))
    if ("tokens" in given) == ("jwt" in given):
        raise node.error('needs either "tokens" or "jwt"')
    verifier = _tokens(given["tokens"]) if "tokens" in given else _jwt(given["jwt"], folder)
    lists = {key: given[key].texts() for key in ("authorization_servers", "scopes") if key in given}
    resource = given["resource"].text() if "resource" in given else None
    with _blaming(node):
        return BearerAuth(verifier, resource=resource, **lists)


def _tokens(node: Node) -> StaticTokens:
    tokens: dict[str, Identity] = {}
    for subject, entry in node.fields().items():
        given = {"token": entry}
        if not isinstance(entry.value, str):
            given = entry.fields(("token", "scopes")) | {"token": entry.need("token")}
        if (token := given["token"].text()) in tokens:
            raise entry.error(f"has the same token as {tokens[token].subject!r}")
        tokens[token] = Identity(subject, given["scopes"].texts() if "scopes" in given else ())
    if not tokens:
        raise node.error("is empty")
    with _blaming(node):
        return StaticTokens(tokens)


def _jwt(node: Node, folder: Path) -> JWTVerifier:
    given = node.fields(("issuer", "audience", "leeway", "secret", "public_key_file", "jwks_url"))
    options: dict[str, Any] = {key: node.need(key).text() for key in ("issuer", "audience")}
    options |= {key: given[key].text() for key in ("secret", "jwks_url") if key in given}
    if leeway := given.get("leeway"):
        options["leeway"] = 0 if leeway.value == 0 else leeway.number()
    if file := given.get("public_key_file"):
        options["public_key"] = file.contents(file.path(folder))
    with _blaming(node):
        return JWTVerifier(**options)


@contextlib.contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise node.error(str(error)) from None
