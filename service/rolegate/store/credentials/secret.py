"""Makes secrets, and the digests that are stored in their place."""

import hmac
import re
import secrets
from base64 import urlsafe_b64encode
from hashlib import sha256

KEY_PREFIX, APP_TOKEN_PREFIX = "rgk_", "rga_"
SECRET = re.compile(r"(rg[a-z]_)[A-Za-z0-9_-]{43}")  # whatever `new_secret` makes


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(32)


def derived_secret(prefix: str, parent: str, salt: str) -> str:
    """Like a new one, but whoever has both the parent secret and the salt can make it again."""
    made = hmac.digest(salt.encode(), parent.encode(), "sha256")
    return prefix + urlsafe_b64encode(made).decode().rstrip("=")


def digest(secret: str) -> str:
    """A secret has 256 random bits, so a fast hash with no salt is enough."""
    return sha256(secret.encode()).hexdigest()
