"""The keys that tokens are checked against: one that is given, or those an issuer publishes."""

import contextlib
import math
import time
import urllib.parse
from typing import Any

import attrs
import trio
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from joserfc import errors, jwk, jws

from mcpipe.auth.errors import AuthError
from mcpipe.pipeline.failures import logger
from mcpipe.pipeline.network import is_loopback
from mcpipe.protocol import codec
from mcpipe.protocol.errors import quoted

_FETCH_SECONDS = 5
_FIRST_RETRY_SECONDS = 1  # While there is no key at all, and so nobody can get in.
_MAX_DOCUMENT_BYTES = 2**20
_MAX_KEYS = 100


class _Registry(jws.JWSRegistry):
    max_header_length = 8192  # Some issuers put a certificate there.


@attrs.frozen
class Key:
    material: jwk.Key
    algorithm: str
    kid: str | None = None


def from_secret(secret: str | bytes) -> Key:
    data = secret.encode() if isinstance(secret, str) else secret
    if b"-----BEGIN" in data:
        raise ValueError("This secret is a PEM key: give it as public_key")
    if len(data) < 32:
        raise ValueError("An HS256 secret needs at least 32 bytes")
    return Key(jwk.OctKey.import_key(data), "HS256")


def from_pem(pem: str | bytes) -> Key:
    data = pem.encode() if isinstance(pem, str) else pem
    try:
        public = serialization.load_pem_public_key(data)
    except ValueError:
        raise ValueError("public_key must be PEM text that has BEGIN PUBLIC KEY") from None
    algorithm = _algorithm_for(public)
    return Key(jwk.import_key(data, "RSA" if algorithm == "RS256" else "EC"), algorithm)


def _from_jwk(published: Any) -> Key:
    if published["kty"] not in ("RSA", "EC") or published.get("use", "sig") != "sig":
        raise ValueError("not a public key for signatures")
    material: Any = jwk.import_key(published)
    algorithm = _algorithm_for(material.public_key)
    if published.get("alg", algorithm) != algorithm:
        raise ValueError("meant for another algorithm")
    return Key(material, algorithm, published.get("kid"))


def _algorithm_for(public: object) -> str:
    if isinstance(public, rsa.RSAPublicKey) and public.key_size >= 2048:
        return "RS256"
    if isinstance(public, ec.EllipticCurvePublicKey) and isinstance(public.curve, ec.SECP256R1):
        return "ES256"
    raise ValueError("A public key must be RSA of at least 2048 bits, or EC on P-256")


class Keys:
    async def _candidates(self, kid: object) -> list[Key]:
        raise NotImplementedError

    async def open(self, token: bytes) -> bytes:
        """Return the token's payload, if one of the keys signed it."""
        signed = jws.extract_compact(token, registry=_Registry())
        for key in await self._candidates(signed.headers().get("kid")):
            if key.algorithm == signed.headers().get("alg"):
                registry = _Registry(algorithms=[key.algorithm], strict_check_header=False)
                if jws.validate_compact(signed, key.material, registry=registry):
                    return signed.payload
        raise AuthError(401, reason="no known key has signed the token")


@attrs.frozen
class OneKey(Keys):
    key: Key = attrs.field(repr=False)

    async def _candidates(self, kid: object) -> list[Key]:
        return [self.key]


class Published(Keys):
    def __init__(self, issuer: str, url: str | None, ttl: float, refetch_interval: float) -> None:
        _check_url(url or issuer)
        self._issuer = issuer
        self._url = url
        self._ttl = ttl
        self._refetch_interval = refetch_interval
        self._keys: list[Key] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = trio.Lock()

    def _matching(self, kid: object) -> list[Key]:
        return [key for key in self._keys if kid in (None, key.kid)]

    async def _candidates(self, kid: object) -> list[Key]:
        found = self._matching(kid)
        if found and (time.monotonic() < self._fetched_at + self._ttl or self._fetching.locked()):
            return found
        async with self._fetching:
            interval = min(self._refetch_interval, math.inf if self._keys else _FIRST_RETRY_SECONDS)
            known_by_now = not found and self._matching(kid)
            if not known_by_now and time.monotonic() >= self._tried_at + interval:
                await self._refresh()
        return self._matching(kid)

    async def _refresh(self) -> None:
        try:
            with trio.fail_after(_FETCH_SECONDS, shield=True):  # Other requests wait for it too.
                document = await _get(self._url or await self._discover())
            keys = []
            for published in document["keys"][:_MAX_KEYS]:
                with contextlib.suppress(ValueError, KeyError, TypeError, errors.JoseError):
                    keys.append(_from_jwk(published))
            self._keys, self._fetched_at = keys, time.monotonic()
            if not keys:
                logger.warning("%s publishes no RS256 or ES256 key", self._issuer)
        except Exception as error:
            logger.warning("Cannot fetch the keys of %s: %s", self._issuer, quoted(error, 500))
        self._tried_at = time.monotonic()

    async def _discover(self) -> str:
        """Try RFC 8414's place and OpenID Connect's two, in the order that MCP gives."""
        url = urllib.parse.urlsplit(self._issuer)
        origin, path, problems = f"{url.scheme}://{url.netloc}", url.path.rstrip("/"), []
        for place in dict.fromkeys(
            (
                f"{origin}/.well-known/oauth-authorization-server{path}",
                f"{origin}/.well-known/openid-configuration{path}",
                f"{origin}{path}/.well-known/openid-configuration",
            )
        ):
            try:
                metadata = await _get(place)
                if metadata["issuer"] != self._issuer:
                    raise ValueError(f"it names the issuer {metadata['issuer']!r}")
                return _check_url(metadata["jwks_uri"])
            except (ValueError, KeyError, TypeError) as error:
                problems.append(f"{place}: {error}")
        raise ValueError("; ".join(problems))


def _check_url(text: str) -> str:
    url = urllib.parse.urlsplit(text)
    if url.scheme == "https" or (url.scheme == "http" and is_loopback(url.hostname or "")):
        return text
    raise ValueError(f"Keys are fetched only over https, or from loopback, not from {text!r}")


async def _get(url: str) -> Any:
    import httpx2

    direct = is_loopback(httpx2.URL(url).host)  # A transport of our own turns HTTP_PROXY off.
    client = httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport() if direct else None)
    async with client, client.stream("GET", url) as response:
        if response.status_code != 200:
            raise ValueError(f"status {response.status_code}")
        body = b""
        async with contextlib.aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                if len(body := body + chunk) > _MAX_DOCUMENT_BYTES:
                    raise ValueError(f"over {_MAX_DOCUMENT_BYTES} bytes")
    return codec.decode(body)
