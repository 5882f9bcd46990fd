"""A break is accepted if the changelog has its flag, field or Python name in backticks."""

import re

CHANGELOG = "docs/CHANGELOG.md"


def named_since(then, now):
    """The words in backticks, in the lines that the file `now` has gained over the file `then`."""
    old, new = (file.read_text().splitlines() if file.exists() else [] for file in (then, now))
    gained = "\n".join(line for line in new if line not in old and not line.startswith("```"))
    return set(re.findall(r"[\w/-]+", " ".join(re.findall(r"`([^`]+)`", gained))))


def with_the_keys_of(then, now, named=()):
    """`now`, to compare with `then`. An answer may gain keys, and lose those that are named."""
    if isinstance(then, dict) and isinstance(now, dict):
        lost = {key: then[key] for key in then.keys() - now.keys() if _either_case(key, named)}
        kept = then.keys() & now.keys()
        return lost | {key: with_the_keys_of(then[key], now[key], named) for key in kept}
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [with_the_keys_of(*pair, named) for pair in zip(then, now, strict=True)]
    return now


def _either_case(key, named):
    """Protobuf's JSON has defaultWorkspace for default_workspace."""
    return key in named or re.sub("[A-Z]", lambda upper: f"_{upper[0].lower()}", key) in named
