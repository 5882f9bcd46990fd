"""Policy folders to edit."""

import shutil

from tests.support.processes import ROOT

VIEWER_REFUSAL = (
    "Refused (missing_permission): "
    'your role in this mailbox is Viewer, which does not include "Send email"'
)


def copy_shipped(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("catalog.toml", "roles.csv", "addresses.csv"):
        shutil.copyfile(ROOT / "policies" / name, folder / name)
    return folder


def edit(path, old, new):
    """Saves in place, as most editors do."""
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def append(path, *lines):
    with path.open("a") as file:
        file.write("".join(line + "\n" for line in lines))
