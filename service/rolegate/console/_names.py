"""Reads a pasted list of people, and asks about names that are nearly someone's who is here."""

import re
from collections.abc import Sequence

from rolegate.common.text import folded
from rolegate.console._forms import FormError
from rolegate.console._screen import Screen
from rolegate.console._words import GROUP
from rolegate.pages.serving import Form

MOST_LISTED = 100

_ITEM = re.compile(r'(?:"[^"\n]*"|[^,;\r\n])+')
_IN_BRACKETS = re.compile(r'(?:"[^"]*+"|[^<>@"])*+<([^<>]+)>')
_TWO_EMAILS = re.compile(r"@[^\s@]*+\s[^@]*+@")
_MOST_LOOKALIKES = 5
_LONGEST = 255  # the service's limit for a name


def read_list(form: Form, field: str) -> list[str]:
    """Returns the ids or emails in a column, or in the To line of an email, without repeats."""
    items = [*filter(None, map(str.strip, _ITEM.findall(form.get(field, ""))))]
    has_names = any(map(_IN_BRACKETS.fullmatch, items))
    found: dict[str, str] = {}
    for item in items:
        shown = f"“{item[:80]}”"
        if bracketed := _IN_BRACKETS.fullmatch(item):
            item = bracketed[1].strip()
        elif has_names and "@" not in item:  # as in: Berg, Ben <ben@acme.example>
            raise FormError(f"{shown} may be part of a name. Leave out the names, or their commas.")
        elif item[0] == item[-1] == '"':
            item = item[1:-1]
        if "\t" in item or _TWO_EMAILS.search(item):
            raise FormError(f"{shown} looks like two things. Put one person on each line.")
        if len(item) > _LONGEST:
            raise FormError(f"{shown} is too long for an id. Put one person on each line.")
        if (first := found.setdefault(folded(item), item)) != item:
            raise FormError(f"The list has both {first} and {item}. Keep the one that is right.")
        if len(found) > MOST_LISTED:
            raise FormError(f"The list has over {MOST_LISTED} people. Do it in parts.")
    return list(found.values())


async def _lookalikes(screen: Screen, names: Sequence[str]) -> dict[str, list[str]]:
    """Finds who has such a name in another letter case, or as their display name or email."""
    # The service refuses a longer name, which would also be slow to fold.
    names = [name for name in names if len(name) <= _LONGEST and screen.may_view]
    known: dict[str, set[str]] = {}
    if people := [name for name in names if not screen.group_in(name)]:
        for one in (await screen.ask("ListPeople", named=people, page_size=1000)).people:
            texts = one.user, one.profile.display_name, one.profile.email
            known[one.user] = set(map(folded, texts))
    for group in filter(None, map(screen.group_in, names)):
        for one in (await screen.ask("ListGroups", search=group, omit_members=True)).groups:
            known[GROUP + one.name] = {folded(GROUP + one.name)}
    alike = {name: [one for one in known if folded(name) in known[one]] for name in names}
    return {n: some[:_MOST_LOOKALIKES] for n, some in alike.items() if some and n not in known}


async def read_people(screen: Screen, form: Form, field: str) -> list[str]:
    """Returns the users whom a pasted list means."""
    people = await meant(screen, form, read_list(form, field))
    if group := next(filter(screen.group_in, people), None):
        raise FormError(f"“{group}” names a group, and this list is for people.")
    return people


async def meant(screen: Screen, form: Form, names: Sequence[str]) -> list[str]:
    """Returns whom the names stand for. Raises FormError until the admin has said so for each.

    It never guesses, since ids that differ only in letter case can be two people.
    """
    screen.lookalikes = await _lookalikes(screen, names)
    if any(f"meant.{name}" not in form for name in screen.lookalikes):
        raise FormError("Say whom you mean, and then review again.")
    return list(dict.fromkeys(form.get(f"meant.{name}", name) for name in names))


async def ask_again(screen: Screen, typed: Form) -> None:
    """Lets a form that has come back from its review show its questions, with their answers."""
    if typed.get("step") == "back":
        names = [field.removeprefix("meant.") for field in typed if field.startswith("meant.")]
        screen.lookalikes = await _lookalikes(screen, names[:MOST_LISTED])
