"""What the service and the front ends both know of tools with a limit or an approval."""

# These refuse a call only for now, or only with these arguments, although the rules permit it.
METERED_CODES = ("approval_required", "approval_denied", "rate_limited")
