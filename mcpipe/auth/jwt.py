"""Signed access tokens. The key decides the algorithm; a token's own header never does."""

import math

from mcpipe.auth.errors import AuthError
from mcpipe.pipeline.caller import Identity
from mcpipe.protocol import codec


class JWTVerifier:
    """Accepts JWTs from `issuer` for `audience` that have a subject and have not expired.

    Give one of `secret` (HS256), `public_key` (PEM; RS256 or ES256) and `jwks_url`, or none to
    find the keys through the issuer's metadata. Fetched keys are used for `key_ttl` seconds, and
    beyond if the issuer is down. An unknown key causes a fetch, once in `refetch_interval`.
    """

    def __init__(
        self,
        *,
        issuer: str,
        audience: str,
        secret: str | bytes | None = None,
        public_key: str | bytes | None = None,
        jwks_url: str | None = None,
        leeway: float = 30,
        key_ttl: float = 3600,
        refetch_interval: float = 30,
    ) -> None:
        from mcpipe.auth import keys  # Only those who verify tokens pay for the JOSE library.

        if not (issuer and audience and isinstance(issuer, str) and isinstance(audience, str)):
            raise ValueError("JWTVerifier needs an issuer and an audience")
        if sum(source is not None for source in (secret, public_key, jwks_url)) > 1:
            raise ValueError("Give only one of secret, public_key and jwks_url")
        self.issuer = issuer
        self.audience = audience
        self._leeway = leeway
        if secret is not None:
            self._keys = keys.Keys(keys.from_secret(secret))
        elif public_key is not None:
            self._keys = keys.Keys(keys.from_pem(public_key))
        else:
            self._keys = keys.Published(issuer, jwks_url, key_ttl, refetch_interval)

    async def verify(self, token: str) -> Identity:
        from joserfc import errors, jwt

        try:
            claims = codec.decode(await self._keys.open(token.encode()))
            jwt.JWTClaimsRegistry(
                leeway=math.ceil(self._leeway),
                iss={"essential": True, "value": self.issuer},
                aud={"essential": True, "value": self.audience},
                exp={"essential": True},
            ).validate(claims)
        except errors.JoseError as error:
            raise AuthError(401, reason=str(error)) from None
        subject = claims.get("sub") or claims.get("client_id")
        scopes = claims.get("scope") or claims.get("scp") or ""
        if not (subject and isinstance(subject, str)):
            raise AuthError(401, reason="the token has neither sub nor client_id")
        if not isinstance(scopes, str | list) or not all(isinstance(s, str) for s in scopes):
            raise AuthError(401, reason="the token's scopes are neither a string nor a list")
        if isinstance(scopes, str):  # Only a space separates them, and no other white space.
            scopes = filter(None, scopes.split(" "))
        expires_at = float(claims["exp"] + self._leeway)
        return Identity(subject, scopes, issuer=self.issuer, expires_at=expires_at, claims=claims)
