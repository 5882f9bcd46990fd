"""The place of a rule, as reports cite it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypedDict

from rich.text import Text

from rolegate.common.text import printable
from rolegate.formats.rule_file import write_rule
from rolegate.model.rules import Rule

if TYPE_CHECKING:
    from rolegate.store.parsed_policy import ParsedPolicy


class Citation(TypedDict):
    source: str  # a file or a table
    line: int  # or a row's id
    text: str


def cite(folder: "ParsedPolicy", rules: Iterable[Rule]) -> list[Citation]:
    places = ((*folder.place(rule), write_rule(rule)) for rule in rules)
    return [Citation(source=source, line=line, text=text) for source, line, text in places]


def citation_lines(citations: Iterable[Citation], indent: int) -> Text:
    text = Text()
    for cited in citations:
        text.append(f"{' ' * indent}{cited['source']}:{cited['line']}", "cyan")
        text.append(f"  {printable(cited['text'], 2000)}\n", "dim")
    return text
