"""The version check between a front end and the service. `ApiVersion` in common.proto defines it.

A front end states its version in the name of each RPC that it calls, as in `CheckInvoke_api1`. An
older service has no such method, so it can neither answer the request nor execute it.
"""

from rolegate.v1.common_pb2 import ApiVersion

API_VERSION: int = max(ApiVersion.values())


def versioned(method: str, version: int = API_VERSION) -> str:
    """Returns the name or path under which a front end of this version calls an RPC."""
    return f"{method}_api{version}"


def stated_version(method: str) -> int:
    """Returns the version in the name or path of an RPC, or 0 if it states none."""
    _, marker, digits = method.rpartition("_api")
    return int(digits) if marker and digits.isdecimal() and len(digits) < 10 else 0


def served_names(method: str) -> list[str]:
    """Returns every name under which this service answers an RPC, the plain one included."""
    return [method, *(versioned(method, version) for version in range(1, API_VERSION + 1))]
