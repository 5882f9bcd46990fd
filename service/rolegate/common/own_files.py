"""Finds rolegate's own files and folders, such as its tokens, which no tool may reach."""

import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from rolegate.common.protected import Protected

_MAX_SPELLINGS = 40  # of one path, since symlinks can form a loop


def own_files(*given: Path | None) -> Protected:
    """Returns `given`, the state folder and each ROLEGATE_…_FILE as protected paths."""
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
    """Yields the path as given, and each form that it takes as its symlinks are followed."""
    found = [Path(os.path.abspath(path)), real := Path(os.path.realpath(path))]
    for each in found:  # the loop also visits the paths that it appends
        for link in filter(os.path.islink, (each, *each.parents)):
            target = link.readlink()
            start = link.parent.resolve() if ".." in target.parts else link.parent
            followed = Path(os.path.abspath(start / target / each.relative_to(link)))
            if followed not in found and len(found) < _MAX_SPELLINGS:
                found.append(followed)
    yield from found
    # People know these two folders by names that may be symlinks, as /home is on some systems.
    for alias in filter(os.path.isabs, (os.environ.get(name, "") for name in ("HOME", "PWD"))):
        if real.is_relative_to(folder := os.path.realpath(alias)):
            yield alias / real.relative_to(folder)
