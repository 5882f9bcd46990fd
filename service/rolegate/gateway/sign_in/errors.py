"""The reasons why a sign-in, or a refresh at the provider, fails."""

from typing import Literal

from rolegate.mcp._failures import ThrottledLog

# sign_in_failed.html has the words that the person sees for each.
Reason = Literal[
    "expired",
    "denied",
    "unverified_email",
    "bad_user_id",
    "id_taken",
    "not_admitted",
    "misconfigured",
    "unreachable",
]


class SignInError(Exception):
    """Its message is for the operator, and names the setting to check."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def log(self, log: ThrottledLog, what: str) -> None:
        log.warn(f"{what} {self.reason}", f"{what}: {self}")
