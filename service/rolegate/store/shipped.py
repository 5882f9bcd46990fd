"""The policy folder that comes with rolegate, and the three Casbin models in it."""

from base64 import urlsafe_b64encode
from functools import cache
from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path

import casbin

from rolegate.decision.enforcers import Enforcers
from rolegate.model.problems import InvalidPolicy, Problem

_PACKAGE = Path(__file__).resolve().parents[1]

# A wheel holds its own copy of policies/; a checkout has it at the top.
_INCLUDED = _PACKAGE / "policies"
SHIPPED = _INCLUDED if _INCLUDED.is_dir() else _PACKAGE.parents[1] / "policies"

# In a checkout the shipped models are easy to edit, so they are checked against these too.
_FINGERPRINTS = {
    "roles.conf": {"b4f965093cad3b3d"},
    "addresses.conf": {"4203a3d0f380b9f7"},
    "objects.conf": {"47c1747bd103a06d", "d18fc50d6df9e1b0"},  # a folder may hold an earlier one
}
MODEL_FILES = tuple(_FINGERPRINTS)


def model_problems(name: str, text: str) -> list[Problem]:
    """Reports a model that differs from the shipped one in more than comments and spacing."""
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    bare = "".join("".join(lines).split())
    if sha256(bare.encode()).hexdigest()[:16] in _FINGERPRINTS[name]:
        return []
    message = "this differs from the shipped Casbin model, on which sharding and diff depend"
    return [Problem(name, 0, message, fix="restore it; a folder of your own needs no copy")]


@cache
def enforcers() -> Enforcers:
    texts = {name: (SHIPPED / name).read_text("utf-8-sig") for name in MODEL_FILES}
    if problems := [p for name, text in texts.items() for p in model_problems(name, text)]:
        raise InvalidPolicy(problems)
    return Enforcers(*texts.values())


def loaded_casbin() -> str:
    """Returns which Casbin is loaded. Both install to one folder, so it compares file hashes."""
    site = Path(casbin.__file__).parents[1]
    for name in ("pycasbin", "casbin"):
        for found in distributions(name=name, path=[str(site)]):
            code = [f for f in found.files or () if f.parts[0] == "casbin" and f.suffix == ".py"]
            if code and all(f.hash and f.hash.value == _recorded(site / f) for f in code):
                return f"{name} {found.version}"
    return "a mix of pycasbin and casbin"


def _recorded(path: Path) -> str:
    return urlsafe_b64encode(sha256(path.read_bytes()).digest()).decode().rstrip("=")
