"""Signs people in at an OpenID Connect provider, and keeps asking whether it vouches for them."""

from rolegate.gateway.sign_in.web import SignIn

__all__ = ["SignIn"]
