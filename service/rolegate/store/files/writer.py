"""Writes the files of a policy folder, which a running service may be reading."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from rolegate.model.errors import Error


def write_folder(path: Path, texts: Mapping[str, str], *, overwrite: bool, otherwise: str) -> None:
    """Writes the files. Unless `overwrite` is set, raises Error if any of them exists.

    `otherwise` ends that error's message, and tells the user what to do instead.
    """
    if path.exists() and not path.is_dir():
        raise Error(f"{path} is not a folder")
    taken = [name for name in texts if os.path.lexists(path / name)]
    if taken and not overwrite:
        raise Error(f"{path} already has {', '.join(taken)}, so nothing was written; {otherwise}")
    path.mkdir(parents=True, exist_ok=True)
    # All are written before any is put in place, so that a full disk leaves the old policy whole.
    drafts = {path / name: path / f".{name}.{secrets.token_hex(4)}" for name in texts}
    try:
        for (target, draft), text in zip(drafts.items(), texts.values(), strict=True):
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        for target, draft in drafts.items():
            draft.replace(target)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
