"""Reads and writes `gateway.lock`, which is JSON laid out for people who review a diff.

    {"version": 1, "servers": {NAME: {"instructions": [TEXT], "tools": {NAME: [DEFINITION]}}}}

Prompts are like tools, and each list holds a definition's variants. A long string is written as
{"$join": [PART]}, with a line or a sentence in each part.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from rolegate.formats.lines import is_conflict_marker
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.lock import INSTRUCTIONS, Locked, ServerLock
from rolegate.model.errors import Error
from rolegate.store.files.writer import write_folder

_VERSION = 1
_JOIN = "$join"
_LIKE_JOIN = re.compile(r"\$+join").fullmatch  # a server's own key of this form gets one more "$"
_LONG_LINE = 80
_SENTENCE_END = re.compile(r"(?<=[.!?] )(?=\S)|(?<=\u3002)(?=.)")
# Python calls these printable, but they show as nothing: fillers and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
).match
_RESTORE = "restore it from version control, or delete it and run `rolegate gateway lock`"


class _Server(BaseModel):
    model_config = ConfigDict(extra="forbid")

    instructions: list[str] = []
    prompts: dict[str, list[Json]] = {}
    tools: dict[str, list[Json]] = {}


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    version: PositiveInt
    servers: dict[str, _Server]


def read_lock(path: Path) -> dict[str, ServerLock] | None:
    """Returns each server's part, or None if there is no file. Raises Error if it is damaged."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError:
        raise Error(f"{path} is not UTF-8; save it as UTF-8, or {_RESTORE}") from None
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not path.is_symlink():
            return None
        raise Error(f"{path} cannot be read: {error.strerror}") from None
    locks = {}
    for name, server in _parse(path, text).servers.items():
        locks[name] = lock = ServerLock(covered=True)
        for instructions in server.instructions:
            lock.add(INSTRUCTIONS, instructions)
        for section in get_args(Locked):
            for entry, variants in getattr(server, section).items():
                for variant in variants:
                    lock.add((section, entry), variant | {"name": entry})
    return locks


def _parse(path: Path, text: str) -> _File:
    try:
        document = json.loads(text, object_pairs_hook=_read_object)
        match document:
            case {"version": int(version)} if version > _VERSION:
                raise Error(f"{path} has version {version} of the format; upgrade rolegate")
        return _File.model_validate(document)
    except json.JSONDecodeError as error:
        for number, line in enumerate(text.split("\n"), 1):
            if is_conflict_marker(line):
                fix = "keep one side of it, and run `rolegate gateway lock`"
                raise Error(f"{path}:{number}: this is an unfinished merge; {fix}") from None
        fault = f"{path}:{error.lineno}: this is not valid JSON ({error.msg})"
    except ValidationError as error:
        first = error.errors()[0]
        why = {"missing": "is missing", "extra_forbidden": "is unknown"}.get(first["type"])
        place = ".".join(map(str, first["loc"])) or "its content"
        fault = f"{path}: {place} {why or 'is not valid'}"
    except (ValueError, RecursionError) as error:
        fault = f"{path}: {error}"
    raise Error(f"{fault}; {_RESTORE}")


def _read_object(pairs: list[tuple[str, Any]]) -> Json | str:
    """Undoes `_laid_out` for one object."""
    found = dict(pairs)
    if len(found) < len(pairs):  # a reviewer would read the first, and the parser keep the last
        [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {json.dumps(twice)} is there twice")
    if _JOIN not in found:
        return {key[1:] if _LIKE_JOIN(key) else key: value for key, value in pairs}
    match pairs:
        case [(_, list(parts))] if all(isinstance(part, str) for part in parts):
            return "".join(parts)
    raise ValueError(f'a "{_JOIN}" must stand alone, and hold a list of strings')


def lock_text(locks: Mapping[str, ServerLock]) -> str:
    parts: Json = {name: {} for name in locks}
    for name, lock in locks.items():
        for (section, entry), texts in lock.variants.items():
            variants = [_unnamed(text) for text in texts]
            if section == "instructions":
                parts[name][section] = variants
            else:
                parts[name].setdefault(section, {})[entry] = variants
    return _dumped({"version": _VERSION, "servers": _laid_out(parts)}) + "\n"


def write_lock(path: Path, locks: Mapping[str, ServerLock]) -> None:
    """Replaces the file in one step, since a running gateway may be reading it."""
    path = path.resolve()
    write_folder(path.parent, {path.name: lock_text(locks)}, overwrite=True, otherwise="")


def variant_lines(text: str) -> list[str]:
    """Returns one of a `ServerLock`'s variants as the file shows it, which is safe to print."""
    return _dumped(_laid_out(_unnamed(text))).split("\n")


def visible(text: str) -> str:
    """Returns the text with JSON's escape for each character that a reader would not see."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(c if c.isprintable() and not _BLANK(c) else json.dumps(c)[1:-1] for c in text)


def _unnamed(text: str) -> Json | str:
    definition: Json | str = json.loads(text)
    if isinstance(definition, dict):
        del definition["name"]
    return definition


def _laid_out(value: object) -> object:
    """Returns the value with its keys sorted, and its long strings in parts."""
    match value:
        case dict():
            return {f"${k}" if _LIKE_JOIN(k) else k: _laid_out(value[k]) for k in sorted(value)}
        case list():
            return [_laid_out(each) for each in value]
        case str():
            parts = [
                part
                for line in value.splitlines(keepends=True)
                for part in (_SENTENCE_END.split(line) if len(line) > _LONG_LINE else [line])
            ]
            return {_JOIN: parts} if len(parts) > 1 else value
    return value


def _dumped(value: object) -> str:
    return "\n".join(map(visible, json.dumps(value, indent=2, ensure_ascii=False).split("\n")))
