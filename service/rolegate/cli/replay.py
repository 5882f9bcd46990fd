"""`rolegate replay`."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from decimal import Decimal
from functools import partial
from json import dump
from pathlib import Path
from typing import Annotated, get_args

import typer
from rich.text import Text

from rolegate.analysis import replay as analysis
from rolegate.analysis.replay import ASKS, CHANGES, DIFFERENCES, WAITS, Change, Group, Replay, Row
from rolegate.cli.shared.options import Everything, Json, with_flag_groups
from rolegate.cli.shared.output import out, working
from rolegate.cli.shared.policies import AccessSource
from rolegate.common.text import printable
from rolegate.formats.log_entries import LogReader, Skip
from rolegate.model.addresses import Access
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Error
from rolegate.model.names import ANY
from rolegate.model.objects import ObjectType
from rolegate.model.wording import counted, some_of

_MOST_NAMES = 4
# Each section's title, its style, and how many groups it shows.
_SECTIONS: dict[Change, tuple[str, str, int]] = {
    "newly_allowed": ("NEWLY ALLOWED", "bold reverse yellow", 10),
    "newly_refused": ("Newly refused", "bold red", 4),
    "newly_asks": ("Would newly ask the person", "bold", 2),
    "other_reason": ("Refused for another reason", "bold", 4),
    "cannot_tell": ("Cannot tell", "bold yellow", 3),
    "still_refused": ("Still refused", "bold", 4),
    "still_asks": ("Would still ask the person", "bold", 2),
}
_SKIPS: dict[Skip, tuple[str, str]] = {
    "other": ("line that is no decision", "lines that are no decisions"),
    "damaged": ("entry that is cut short or damaged", "entries that are cut short or damaged"),
    "malformed": ("malformed check", "malformed checks"),
}


@with_flag_groups
def replay(
    *,
    log: Annotated[
        str,
        typer.Argument(
            help="The file that --decision-log wrote, or - for standard input.", metavar="LOG"
        ),
    ],
    source: AccessSource,
    everything: Everything = False,
    json: Json = False,
) -> None:
    """Exits 1 if any differs. Exits 2 if none differs, but the log has too little to decide some
    calls.

    Each call is decided as of the time when it was made. Checks with the same user, tool and
    call_id count as one call, which ends at its first refusal. Lines that are not decisions are
    skipped and counted.

    Like the rules, the directory counts as it is today. A call that was refused for a suspension
    stays refused. An approver's answer stands. If the draft changes a tool's limit, the calls in
    the log are counted against it.

    The report says "Cannot tell" if a verdict depends on something that the log lacks, such as an
    argument that only the new catalog binds. To avoid that, bind the arguments before the dry run
    that writes the log.
    """
    reader = LogReader()
    with nullcontext(sys.stdin.buffer) if log == "-" else Path(log).open("rb") as file:
        policy = source.policy()
        with working("Replaying"):
            found = analysis.replay(policy, reader.calls(iter(partial(file.read, 2**16), b"")))
    skipped = _skipped_words(reader.skipped)
    if not found.counts:
        raise Error(
            f"{'the input' if log == '-' else log} has no decision to replay"
            f"{skipped and f', only {skipped}'}; give what --decision-log wrote, "
            "uncompressed, in UTF-8 or with a BOM"
        )
    if json:
        # Escape all but ASCII, so that logged text cannot control the terminal.
        dump(_as_json(found, reader.skipped), sys.stdout, indent=2)
        print()
    else:
        for text in _as_text(found, policy.catalog, everything):
            out.print(text)
        if skipped:
            out.print(f"Skipped {skipped}.", style="yellow")
    raise typer.Exit(1 if found.different else 2 if found.counts["cannot_tell"] else 0)


def _as_text(found: Replay, catalog: Catalog, everything: bool) -> Iterator[Text]:
    for change, (title, style, most) in _SECTIONS.items():
        groups = [group for group in found.groups if group.heading.change == change]
        if not groups:
            continue
        if any(group.heading.code == WAITS for group in groups):
            title = title.replace("the person", "the person or an approver")
        yield Text(f"{title}: {counted(found.counts[change], 'call')}", style)
        for group in groups if everything else groups[:most]:
            lines = _in_full(group) if everything else _in_short(group, catalog)
            yield Text("\n".join(lines))
        if not everything and (hidden := sum(group.rows.total() for group in groups[most:])):
            yield Text(f"  and {counted(hidden, 'more call')}, which --all shows")
        yield Text()
    yield Text(_summary(found), "bold")


def _skipped_words(skipped: Mapping[Skip, int]) -> str:
    return ", ".join(counted(skipped[why], *_SKIPS[why]) for why in _SKIPS if skipped.get(why))


def _summary(found: Replay) -> str:
    counts = found.counts
    different, unknown = sum(counts[change] for change in DIFFERENCES), counts["cannot_tell"]
    words = f"Of {counted(counts.total(), 'call')}, the draft decides {different:,} differently"
    if different:
        words += f" ({counts['newly_allowed']:,} newly allowed)"
    words += f" and {counts.total() - different - unknown:,} as before."
    return words + (f" The log does not tell for {unknown:,}." if unknown else "")


def _in_short(group: Group, catalog: Catalog) -> Iterator[str]:
    rows = group.rows
    yield _heading(group, _commonest((row.user or "(unknown)", n) for row, n in rows.items()))
    yield f"    {_commonest((str(row.entry), n) for row, n in rows.items())}"
    used: defaultdict[tuple[str, Access], set[str]] = defaultdict(set)
    for row in rows:
        for kind, value, access in row.values:
            used[kind, access].add(value)
    for (kind, access), values in sorted(used.items()):
        yield f"    {kind}:{access} {_gathered(catalog.type_of(kind), values)}"
    yield _verdicts(group)


def _in_full(group: Group) -> Iterator[str]:
    yield _heading(group, counted(len({row.user for row in group.rows}), "user"))
    yield _verdicts(group)
    for row, count in group.rows.most_common():
        values = (f"{kind}:{access} {value}" for kind, value, access in row.values)
        cells = (printable(cell, 5000) for cell in (row.user, str(row.entry), *values))
        yield f"    {count:>7,}  {'  '.join(cells)}"


def _heading(group: Group, who: str) -> str:
    heading = group.heading
    roles = f" ({', '.join(heading.roles)})" if heading.roles else ""
    where = printable(heading.workspace, 255)
    return f"  {counted(group.rows.total(), 'call')} in {where} by {who}{roles}"


def _verdicts(group: Group) -> str:
    code, sentence = group.heading.code, printable(group.sentence, 2000)
    was = _commonest((_word(row.was), count) for row, count in group.rows.items())
    if not code:
        return f"    was {was}; {sentence}"
    now = _word(code) if code in ("allowed", ASKS, WAITS) else f"{_word(code)}: {sentence}"
    return f"    {now}" if group.heading.change.startswith("still") else f"    {was} → {now}"


def _word(code: str) -> str:
    return {ASKS: "asks the person", WAITS: "asks an approver"}.get(code, code)


def _commonest(counts: Iterable[tuple[str, int]]) -> str:
    total: Counter[str] = Counter()
    for name, count in counts:
        total[name] += count
    return some_of([printable(name, 255) for name, _ in total.most_common()], _MOST_NAMES)


def _gathered(type_: ObjectType, values: set[str]) -> str:
    """Summarizes values by folder or domain, as in "120 in /projects/**, /etc/passwd".

    That keeps a rare value from being lost among many similar ones.
    """
    if type_.family == "number" and len(values) > _MOST_NAMES:
        least, *_, most = sorted(values, key=Decimal)
        return f"{len(values):,} in {least}..{most}"
    ancestors = {
        value: [p for p in reversed(type_.patterns_over(value)) if p not in (ANY, "/**")] or [value]
        for value in sorted(values)
    }
    best: list[list[str]] = []
    for depth in range(max(map(len, ancestors.values()))):
        level: defaultdict[str, list[str]] = defaultdict(list)
        for value, patterns in ancestors.items():
            level[patterns[min(depth, len(patterns) - 1)]].append(value)
        if best and len(level) > _MOST_NAMES + 1:
            break
        best = sorted(level.values(), key=len, reverse=True)

    def words(alike: list[str]) -> str:
        if len(alike) == 1:
            return alike[0]
        levels = zip(*map(ancestors.__getitem__, alike), strict=False)
        shared = [patterns[0] for patterns in levels if len(set(patterns)) == 1]
        return f"{len(alike):,} in {shared[-1]}"

    return some_of([printable(words(alike), 120) for alike in best], _MOST_NAMES)


def _as_json(found: Replay, skipped: Mapping[Skip, int]) -> dict[str, object]:
    return {
        "different": found.different,
        "counts": {change: found.counts[change] for change in CHANGES},
        "skipped": {why: skipped.get(why, 0) for why in get_args(Skip)},
        "groups": [
            {
                "change": group.heading.change,
                "workspace": group.heading.workspace,
                "roles": group.heading.roles,
                "now": group.heading.code or None,
                "sentence": group.sentence,
                "calls": [_row(row, count) for row, count in group.rows.most_common()],
            }
            for group in sorted(found.groups, key=lambda group: CHANGES.index(group.heading.change))
        ],
    }


def _row(row: Row, count: int) -> dict[str, object]:
    values = [value._asdict() for value in row.values]
    kind, name = row.entry
    return {"user": row.user, kind: name, "values": values, "was": row.was, "count": count}
