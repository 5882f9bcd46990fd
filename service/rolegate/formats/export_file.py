"""Reads and writes exported.toml, which records the database and revision of an export.

It is a separate file so that it survives when the other files are edited or replaced.
"""

import re
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

from rolegate.formats.toml_file import TomlFile

EXPORTED = "exported.toml"

_FIX = "restore the file or export again; without the file, `apply` may undo later changes"


class Exported(NamedTuple):
    revision: int
    stamp: str  # distinguishes it from the same revision number in another database
    database: str = ""  # the database's identity, or empty if it had none
    id: str = ""  # a digest of this file, which only copies of this export share


def write_exported(exported: Exported, time: datetime) -> str:
    """Returns the file's text. The time gives two exports of one revision different ids."""
    return (
        f"# Written by `rolegate export` at {time.isoformat()}. Keep it unchanged with\n"
        "# the other files: by it, `rolegate apply` tells your edits from the database's changes.\n"
        f'revision = {exported.revision}\nstamp = "{exported.stamp}"\n'
        f'database = "{exported.database}"\n'
    )


def read_exported(text: str) -> Exported:
    """Parses the file. Raises InvalidPolicy if it is not as `export` wrote it."""
    file = TomlFile(EXPORTED, text)
    document = file.parse()
    file.known_keys((), document, ("revision", "stamp", "database"))
    revision, stamp = document.get("revision"), document.get("stamp")
    if type(revision) is not int or not 0 <= revision < 2**63:
        file.report(("revision",), "revision is missing, or is not a revision's number", _FIX)
    if not isinstance(stamp, str) or not re.fullmatch("[0-9a-f]{16}", stamp):
        file.report(("stamp",), "stamp is missing, or is not as `export` wrote it", _FIX)
    database = document.get("database", "")
    if not isinstance(database, str) or not re.fullmatch("([0-9a-f]{16})?", database):
        file.report(("database",), "database is not as `export` wrote it", _FIX)
    file.finish()
    digest = sha256(" ".join(text.split()).encode()).hexdigest()
    return Exported(document["revision"], document["stamp"], database, digest)
