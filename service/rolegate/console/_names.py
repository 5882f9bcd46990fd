"""Reads a pasted list of people, and asks about names that are nearly someone's who is here."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rolegate.client.paging import MAX_PAGE_SIZE
from rolegate.common.text import folded
from rolegate.console._forms import FormError
from rolegate.console._screen import Screen
from rolegate.console._words import GROUP
from rolegate.pages.serving import Form

MOST_PEOPLE = 100

_ITEM = re.compile(r'(?:"[^"\n]*"|[^,;\r\n])+')
_QUOTED_NAME = re.compile(r'"[^"\n]*+"(?=\s*+<)')
_NAMED = re.compile(r"<[^<>@]*+@")  # an email that follows a name
_MOST_LOOKALIKES = 5
_LONGEST = 255  # the service's limit for a name


def read_list(form: Form, field: str) -> list[str]:
    """Returns the ids or emails in a column, or in the To line of an email, without repeats."""
    pasted = _QUOTED_NAME.sub("", form.get(field, ""))
    has_emails, has_names = "@" in pasted, bool(_NAMED.search(pasted))
    found: dict[str, str] = {}
    for item in filter(None, map(str.strip, _ITEM.findall(pasted))):
        if is_quoted := item[0] == item[-1] and item[0] in "\"'":
            names = [item[1:-1]]
        else:
            names = list(_emails_in(item)) if "@" in item else [item]
            # As in `Berg, Ben <ben@x>`, `Ana Ng ana@x` and `Ana Ng,ana@x`.
            is_suspect = has_names or (has_emails and len(item.split()) > 1)
            if stray := next((name for name in names if is_suspect and "@" not in name), ""):
                raise FormError(
                    f"“{stray[:80]}” may be a name. Leave it out, or quote it if it is an id."
                )
        for name in filter(None, names):
            if "\t" in name or len(name) > _LONGEST:
                raise FormError(f"“{name[:80]}” looks like several things. Put one on each line.")
            if (first := found.setdefault(name if is_quoted else folded(name), name)) != name:
                raise FormError(f"The list has both {first} and {name}. Quote both if they differ.")
            if len(found) > MOST_PEOPLE:
                raise FormError(f"The list has over {MOST_PEOPLE} entries. Do it in parts.")
    return list(found.values())


def as_list(names: Iterable[str]) -> str:
    """Returns the text that `read_list` reads as these names."""
    return "\n".join(f'"{name}"' if re.search(r"[,;\s]", name) else name for name in names)


def _emails_in(item: str) -> Iterator[str]:
    """Drops the name before each address that is in angle brackets."""
    *named, rest = item.split(">")
    for one in named:
        name, _, address = one.rpartition("<")
        yield from (word.strip("'") for word in name.split() if "@" in word)
        yield address.strip().removeprefix("mailto:")
    yield from rest.split()


async def _lookalikes(screen: Screen, names: Sequence[str]) -> dict[str, list[str]]:
    """Finds who has such a name in another letter case, or as their display name or email."""
    # The service refuses a longer name, which would also be slow to fold.
    names = [name for name in names if len(name) <= _LONGEST and screen.may_view]
    known: dict[str, set[str]] = {}
    if people := [name for name in names if not screen.group_in(name)]:
        for one in (await screen.ask("ListPeople", named=people, page_size=MAX_PAGE_SIZE)).people:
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
        screen.lookalikes = await _lookalikes(screen, names[:MOST_PEOPLE])
