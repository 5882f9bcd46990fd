"""Reads Casbin's model.conf and policy.csv for `rolegate import`, and notes what is not RBAC."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rolegate.formats.cells import split_cells
from rolegate.formats.lines import CONFLICT, is_conflict_marker, is_title, split_lines
from rolegate.model.errors import Error
from rolegate.model.names import ANY, escaped, quoted
from rolegate.model.rules import BadRule

_ALLOW = "some(where(p.eft==allow))"
_EFFECTS = (_ALLOW, f"{_ALLOW}&&!some(where(p.eft==deny))", "priority(p.eft)||deny")
# With each of these functions, a plain name matches at least itself.
_WIDER = re.compile(r"(?:keyMatch[2-5]?|globMatch|regexMatch|g2)\((r\.\w+),(p\.\w+)\)")

_TYPE = re.compile(r"\W*+([pg]\d*+)(?!\w)", re.IGNORECASE).match
_DENY = re.compile(r"\bdeny\b", re.IGNORECASE).search
_CONDITION = re.compile(r"\b[rp]\d*\.\w+\.\w|[=!<>]=|&&|\|\||\s[<>]\s").search
_PATTERN = re.compile(r"[*?{}()\[\]|^$+\\]|/:").search
# Narrower than _PATTERN, since "auth0|5f7c", "deploy[bot]" and "ana+ci@acme.example" are user ids.
_SUBJECT_PATTERN = re.compile(r"[*{^]|/:|^[\d.]++/\d++$").search


@dataclass(frozen=True)
class Layout:
    """Which cells a `p` line has in addition to a subject, an object and an action."""

    domains: bool
    effects: bool

    def __str__(self) -> str:
        return f"p, SUBJECT, {'DOMAIN, ' * self.domains}OBJECT, ACTION{', EFFECT' * self.effects}"


@dataclass(frozen=True, slots=True)
class Permit:
    """A `p` line. In a deny line, a cell that might be a pattern is replaced by "*"."""

    line: int
    subject: str
    domain: str
    object: str
    action: str


@dataclass(frozen=True, slots=True)
class Link:
    """A `g` line. A cell that might be a pattern is replaced by "*"."""

    line: int
    subject: str
    role: str
    domain: str


@dataclass
class CasbinPolicy:
    """A parsed policy.

    Lines in `faults` cannot be imported. They may still appear in `denies` and `links`, which are
    used to find the allow lines that must be left out too.
    """

    lines: list[str]
    layout: Layout
    allows: list[Permit] = field(default_factory=list)
    denies: list[Permit] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    pairs: dict[tuple[str, str], int] = field(default_factory=dict)  # (object, action) → line
    grouped: set[str] = field(default_factory=set)  # the groups of resources that `g2` lines define
    faults: dict[int, str] = field(default_factory=dict)  # line number → why it cannot be imported


def read_model(name: str, text: str) -> Layout:
    """Returns the layout. Raises Error if the model could refuse what the standard one allows."""
    joined = "\n".join(line.partition("#")[0].strip() for line in split_lines(text))
    settings = dict(re.findall(r"^(\w+)=(.*)", re.sub(r"\\\n|[ \t]", "", joined), re.MULTILINE))

    def unlike(what: str, key: str) -> Error:
        found = quoted(settings[key]) if key in settings else "missing"
        return Error(f"{name} is not stock RBAC, so nothing was written: its {what} is {found}")

    asked, stated = settings.get("r", "").split(","), settings.get("p", "").split(",")
    layout = Layout(len(asked) == 4, stated[-1] == "eft")
    if len(asked) not in (3, 4):
        raise unlike("request", "r")
    if len(stated) != len(asked) + layout.effects:
        raise unlike("policy definition", "p")
    if settings.get("g") != "_,_" + ",_" * layout.domains:
        raise unlike("role definition", "g")
    if settings.get("e") not in _EFFECTS:
        raise unlike("effect", "e")
    stock = {f"g(r.{asked[0]},p.{stated[0]}{f',r.{asked[1]}' * layout.domains})"}
    stock |= {f"r.{r}==p.{p}" for r, p in zip(asked[1:], stated[1:], strict=False)}
    matcher = re.sub(r"(p\.\w+)==(r\.\w+)", r"\2==\1", settings.get("m", ""))
    if not layout.effects:  # with effects, a deny line could match more than its plain name
        matcher = _WIDER.sub(r"\1==\2", matcher)
    if set(matcher.split("&&")) != stock:
        raise unlike("matcher", "m")
    return layout


def read_policy(text: str, layout: Layout | None) -> CasbinPolicy:
    """Parses the text. Without a `layout`, it guesses one. If there are no domains, each is ""."""
    lines = split_lines(text)
    rows: dict[int, list[str]] = {}
    faults = {}
    for number, line in enumerate(lines, 1):
        try:
            cells = split_cells(line)
            if cells and (rows or _TYPE(line) or not is_title(line, prose=len(cells) < 3)):
                rows[number] = cells
        except BadRule as error:
            rows[number], faults[number] = [], str(error)
    policy = CasbinPolicy(lines, layout or _usual_layout(list(rows.values())))
    for number, cells in rows.items():
        if fault := _read_line(policy, number, cells, layout is not None):
            faults.setdefault(number, fault)
    # Casbin reads these lines differently. If that is true of most lines, a spreadsheet has saved
    # the file, and our reading is the one that was meant.
    odd = [n for n, cells in rows.items() if cells and cells != _as_casbin_reads(lines[n - 1])]
    for number in odd:
        if 2 * len(odd) <= len(rows) or re.search(r"\s#", lines[number - 1]):
            why = "Casbin reads it otherwise, for a comment, a separator or an invisible character"
            faults.setdefault(number, why)
    for number, cells in rows.items():
        if any(escaped(cell) != cell for cell in cells):
            why = "Casbin's ports disagree on a cell with a comma, a quote or an unbalanced bracket"
            faults.setdefault(number, why)
    policy.faults = faults
    return policy


def _as_casbin_reads(line: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip().rstrip(", ")], skipinitialspace=True))
    except csv.Error:
        return []
    return list(filter(None, map(str.strip, cells)))


def _has_effect(cells: Sequence[str]) -> bool:
    return cells[-1].lower() in ("allow", "deny")


def _usual_layout(rows: Sequence[list[str]]) -> Layout:
    """Guesses the layout, mainly from `g` lines, since a `p` line's extra cell is ambiguous."""
    permits = [cells for cells in rows if cells[:1] == ["p"]]
    links = [len(cells) for cells in rows if cells[:1] == ["g"]]
    widths = [len(cells) - _has_effect(cells) for cells in permits]
    lead = links.count(4) - links.count(3) or widths.count(5) - widths.count(4)
    domains = {cells[3] for cells in rows if cells[:1] == ["g"] and len(cells) == 4}
    second, third = ({cells[n] for cells in permits if len(cells) > 4} for n in (2, 3))
    if lead > 0 and domains & third and not domains & second:
        raise Error("the p lines seem to have the domain after the object; put it before")
    return Layout(lead > 0, 2 * sum(map(_has_effect, permits)) > len(permits))


def _read_line(policy: CasbinPolicy, number: int, cells: list[str], is_sure: bool) -> str | None:
    line = policy.lines[number - 1]
    type_ = found[1].lower() if (found := _TYPE(line)) else ""
    if type_ == "p":
        fault = _read_permit(policy, number, cells[1:], is_sure)
    elif type_ == "g":
        fault = _read_link(policy, number, cells[1:])
    elif type_.startswith("g"):
        policy.grouped.update(cells[2:3] or [ANY])
        fault = f"{type_} lines group resources, and rolegate has roles for users only"
    else:
        fault = f"{type_} lines belong to another policy definition" if type_ else None
    if fault or cells[:1] in (["p"], ["g"]):
        return fault
    return CONFLICT if is_conflict_marker(line) else "Casbin does not read it as a rule"


def _read_permit(policy: CasbinPolicy, number: int, cells: list[str], is_sure: bool) -> str | None:
    layout, effect = policy.layout, None
    width = 3 + layout.domains
    # Without the model, a last cell of "deny" must be taken for an effect, and not an action.
    may_deny = layout.effects or not is_sure or len(cells) != width
    if may_deny and cells and (_has_effect(cells) or (layout.effects and len(cells) == width + 1)):
        *cells, effect = cells
    permit = None
    if len(cells) == width:
        subject, *domain, object_, action = cells
        policy.pairs.setdefault((object_, action), number)
        rest = map(_name, (*(domain or [""]), object_, action))
        permit = Permit(number, _subject(subject), *rest)
    if effect and effect.lower() == "deny" and permit:
        policy.denies.append(permit)
        return "rolegate has no deny rules"
    if permit is None and may_deny and _DENY(policy.lines[number - 1]):
        policy.denies.append(Permit(number, ANY, ANY, ANY, ANY))
        return "it seems to deny, and its cells do not say what"
    if fault := _cell_fault(cells, 1):
        return fault
    if permit is None:
        return f"its cells are not: {layout}"
    if effect != "allow" and (effect or layout.effects):
        return 'its effect is not "allow"'
    policy.allows.append(permit)
    return None


def _read_link(policy: CasbinPolicy, number: int, cells: list[str]) -> str | None:
    width = 2 + policy.layout.domains
    subject, role = map(_subject, cells[:2] if cells[1:] else (ANY, ANY))
    domain = "" if width == 2 else _name(cells[2]) if len(cells) == width else ANY
    policy.links.append(Link(number, subject, role, domain))
    if len(cells) == width:
        return _cell_fault(cells, 2)
    shape = f"its cells are not: g, SUBJECT, ROLE{', DOMAIN' * policy.layout.domains}"
    return f"{shape}; the rest may be a condition" if len(cells) > width else shape


def _subject(cell: str) -> str:
    return ANY if _SUBJECT_PATTERN(cell) or _CONDITION(cell) else cell


def _name(cell: str) -> str:
    return ANY if _PATTERN(cell) or _CONDITION(cell) else cell


def _cell_fault(cells: Sequence[str], subjects: int) -> str | None:
    for index, cell in enumerate(cells):
        if not cell:
            return "a cell is empty"
        if _CONDITION(cell):
            return f"{quoted(cell)} is a condition"
        if (_subject if index < subjects else _name)(cell) == ANY:
            return f"{quoted(cell)} looks like a pattern, and only exact names are carried over"
    return None
