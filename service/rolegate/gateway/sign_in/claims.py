"""Reads who someone is from the provider's claims."""

from collections.abc import Mapping
from typing import Any

from rolegate.gateway.sign_in.errors import SignInError
from rolegate.model import names
from rolegate.model.errors import Malformed

Claims = Mapping[str, Any]


def verified_email(claims: Claims) -> str:
    """Returns the email if the provider has verified it, or else ""."""
    # Cognito sends the flag as text, and Entra has a claim of its own for it.
    flag, email = claims.get("email_verified", claims.get("xms_edov")), claims.get("email")
    return _lower(email) if flag in (True, "true") and isinstance(email, str) else ""


def user_id(claims: Claims, claim: str) -> str:
    """Returns the person's id in rolegate. Raises SignInError if `claim` holds no usable one."""
    user = claims.get(claim)
    if not isinstance(user, str) or not user:
        raise SignInError(
            "bad_user_id",
            f"the claim {names.quoted(claim)} is missing or is not text: check "
            f"sign_in.user_claim and sign_in.scopes. The provider sent {', '.join(sorted(claims))}",
        )
    if claim == "sub":
        # Providers make ids such as "samlp|acme|mina@acme.example", which nobody can choose.
        is_email = _lower(user) == _lower(str(claims.get("email")))
    elif is_email := "@" in user:
        user = _lower(user)
    if is_email and _lower(user) != verified_email(claims):
        raise SignInError(
            "unverified_email",
            f"{names.quoted(user)} is an email that the provider has not verified: have it send "
            "that email with email_verified (in Entra, xms_edov), or change sign_in.user_claim",
        )
    try:
        if names.has_prefix(names.user(user), names.GROUP_PREFIX):
            raise Malformed(f'user {names.quoted(user)} may not start with "{names.GROUP_PREFIX}"')
    except Malformed as error:
        raise SignInError("bad_user_id", f"{error}: check sign_in.user_claim") from None
    return user


def _lower(email: str) -> str:
    """Lowers only A to Z, since `str.lower` would turn the Kelvin sign into someone else's k."""
    return "".join(letter.lower() if letter.isascii() else letter for letter in email)
