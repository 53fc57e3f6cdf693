"""Authenticated encryption of the state that a stateless client carries between rounds.

Format 1: "v1." and then, in unpadded URL-safe base64, a 16-byte salt, a 12-byte nonce and the
AES-256-GCM ciphertext. Each state has its own key, HMAC-SHA256(secret, label + salt), so the number
of states that one secret may seal has no practical limit.
"""

import base64
import contextlib
import hmac
import os
import secrets
from collections.abc import Sequence
from typing import Any

_VERSION = "v1."
_MIN_SECRET_BYTES = 16
_PROCESS_SECRET = secrets.token_bytes(32)


class Seal:
    """Seals with the first of `given`, and opens with any of them."""

    def __init__(self, given: str | bytes | Sequence[str | bytes] | None) -> None:
        listed = [given] if isinstance(given, str | bytes) else given or ()
        self._given = _checked(listed, "secret=")
        #: Used while none is configured. Workers inherit it, and replicas agree on one.
        self.fallback = _PROCESS_SECRET

    @property
    def configured(self) -> list[bytes]:
        listed = [part.strip() for part in os.environ.get("MCPIPE_SECRET", "").split(",")]
        return self._given or _checked([part for part in listed if part], "MCPIPE_SECRET")

    @property
    def secrets(self) -> list[bytes]:
        return self.configured or [self.fallback]

    def close(self, data: bytes, binding: bytes) -> str:
        salt, nonce = secrets.token_bytes(16), secrets.token_bytes(12)
        return _text(salt + nonce + _cipher(self.secrets[0], salt).encrypt(nonce, data, binding))

    def open(self, text: str, binding: bytes) -> bytes | None:
        """Return what was sealed, or None unless `text` is untouched and `binding` is the same."""
        from cryptography.exceptions import InvalidTag

        for secret in self.secrets:
            with contextlib.suppress(InvalidTag, ValueError):
                raw = base64.urlsafe_b64decode(text.removeprefix(_VERSION) + "==")
                if _text(raw) == text:
                    data: bytes = _cipher(secret, raw[:16]).decrypt(raw[16:28], raw[28:], binding)
                    return data
        return None


def _checked(given: Sequence[str | bytes], origin: str) -> list[bytes]:
    keys = [each.encode() if isinstance(each, str) else each for each in given]
    if any(len(key) < _MIN_SECRET_BYTES for key in keys):
        raise ValueError(f"{origin} needs at least {_MIN_SECRET_BYTES} random bytes")
    return keys


def _text(raw: bytes) -> str:
    return _VERSION + base64.urlsafe_b64encode(raw).decode().rstrip("=")


def _cipher(secret: bytes, salt: bytes) -> Any:
    # Imported late: it would add a fifth to the start-up of servers that never ask a question.
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(hmac.digest(secret, b"mcpipe request state" + salt, "sha256"))
