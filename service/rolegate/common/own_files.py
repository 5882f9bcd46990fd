"""Finds the files and folders of rolegate's own that a process was given."""

import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from rolegate.common.protected import Protected

_MOST_SPELLINGS = 40  # of one path, since symlinks can form a loop


def own_files(*given: Path | None) -> Protected:
    """`given`, the state folder, and each file of secrets that the environment names."""
    named = (
        Path(value)
        for name, value in os.environ.items()
        if value and (name == "ROLEGATE_STATE" or _names_a_secret_file(name))
    )
    paths = [*filter(None, given), platformdirs.user_state_path("rolegate"), *named]
    found = dict.fromkeys(spelling for path in paths for spelling in _spellings(path))
    return Protected(str(path) for path in found if found.keys().isdisjoint(path.parents))


def _names_a_secret_file(variable: str) -> bool:
    return variable.startswith("ROLEGATE_") and variable.endswith("_FILE")


def _spellings(path: Path) -> Iterator[Path]:
    """The path as it was given, and with each symlink on the way to its file followed."""
    found = [Path(os.path.abspath(path)), real := Path(os.path.realpath(path))]
    for each in found:  # it grows
        for link in filter(os.path.islink, (each, *each.parents)):
            target = link.readlink()
            start = link.parent.resolve() if ".." in target.parts else link.parent
            followed = Path(os.path.abspath(start / target / each.relative_to(link)))
            if followed not in found and len(found) < _MOST_SPELLINGS:
                found.append(followed)
    yield from found
    # People know these two folders by names that may be symlinks, as /home is on some systems.
    for alias in filter(os.path.isabs, (os.environ.get(name, "") for name in ("HOME", "PWD"))):
        if real.is_relative_to(folder := os.path.realpath(alias)):
            yield alias / real.relative_to(folder)
