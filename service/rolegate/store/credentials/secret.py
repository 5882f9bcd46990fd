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
    """Returns a secret that can be computed again, but only from both `parent` and `salt`."""
    made = hmac.digest(salt.encode(), parent.encode(), "sha256")
    return prefix + urlsafe_b64encode(made).decode().rstrip("=")


def digest(secret: str) -> str:
    """Returns the hash to store. A secret has 256 random bits, so it needs no slow, salted one."""
    return sha256(secret.encode()).hexdigest()
