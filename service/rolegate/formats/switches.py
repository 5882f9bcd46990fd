"""Sets and removes `disabled` in a catalog's text, and keeps its comments and layout.

`rolegate disable` also records each entry in a "# Kept disabled:" comment at the top of the stored
catalog. `apply` keeps these notes until `rolegate enable` removes them, so an entry stays disabled
even if one catalog drops it and a later one brings it back.
"""

import json
import re
from dataclasses import replace
from typing import cast

from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model.catalog import EntryName
from rolegate.model.errors import FailedPrecondition
from rolegate.model.names import quoted

_TEXT = r'("(?:[^"\\\x00-\x1f]|\\["\\])++")'
_NOTE = re.compile(rf"^# Kept disabled: (tool|prompt|resource) {_TEXT} {_TEXT}\r?\n", re.MULTILINE)


def noted(text: str) -> dict[EntryName, str]:
    """Returns the entries that `rolegate disable` has switched off, each with its reason."""
    notes = _NOTE.findall(text)
    return {EntryName(kind, json.loads(name)): json.loads(reason) for kind, name, reason in notes}


def without_notes(text: str) -> str:
    return _NOTE.sub("", text)


def switched(text: str, name: EntryName, reason: str) -> str:
    """Returns the catalog's text with the entry disabled, or enabled if `reason` is empty."""
    notes, text = noted(text) | {name: reason}, without_notes(text)
    before = read_catalog(text)
    entries = dict(before.section(name.kind))
    if name.name in entries and entries[name.name].disabled != reason:
        entries[name.name] = replace(entries[name.name], disabled=reason)
        text = _edited(text, name, reason)
        if read_catalog(text) != replace(before, **{f"{name.kind}s": entries}):  # type: ignore[arg-type]
            raise FailedPrecondition(
                f"{name.kind} {quoted(name.name)} cannot be edited as {CATALOG} writes it; "
                "change its `disabled` by hand, and apply the folder"
            )
    return "".join(_note(*note) for note in notes.items() if note[1]) + text


def _note(name: EntryName, reason: str) -> str:
    words = (json.dumps(text, ensure_ascii=False) for text in (name.name, reason))
    return f"# Kept disabled: {name.kind} {' '.join(words)}\n"


def _edited(text: str, name: EntryName, reason: str) -> str:
    import tomlkit  # most processes never edit a catalog
    from tomlkit.items import Item, Table

    document = tomlkit.parse(re.sub("\r(?!\n)", "\n", text))
    entry = document[f"{name.kind}s"][name.name]
    if not reason:
        del entry["disabled"]
    elif "disabled" in entry or not isinstance(entry, Table) or entry.is_super_table():
        entry["disabled"] = reason
    else:
        # tomlkit would add it at the table's end, which is below the next table's comments.
        above = cast(Item, entry.item("requires" if "requires" in entry else "public")).trivia
        line = f"{above.indent}disabled = {tomlkit.string(reason).as_string()}{above.trail}"
        above.trail += line if above.trail.endswith("\n") else "\n" + line
    return document.as_string()
