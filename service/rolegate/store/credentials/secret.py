"""Makes secrets, and the digests that are stored in their place."""

import re
import secrets
from hashlib import sha256

KEY_PREFIX, APP_TOKEN_PREFIX = "rgk_", "rga_"
SECRET = re.compile(r"(rg[a-z]_)[A-Za-z0-9_-]{43}")  # whatever `new_secret` makes


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(32)


def digest(secret: str) -> str:
    """A secret has 256 random bits, so a fast hash with no salt is enough."""
    return sha256(secret.encode()).hexdigest()
