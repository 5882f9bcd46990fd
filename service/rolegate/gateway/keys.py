"""Derives the gateway's keys from its one secret, so that replicas share nothing else."""

from typing import Literal

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

Purpose = Literal["cookies", "vault", "identity", "request state", "account links"]


class Keys:
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    def derive(self, purpose: Purpose) -> bytes:
        return HKDF(SHA256(), 32, None, f"rolegate {purpose}".encode()).derive(self._secret)
