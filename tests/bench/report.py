"""A run's samples as JSON and as Markdown."""

import platform
import re
import statistics
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.bench import oracle
from tests.bench.lab import SERVERS, Scale
from tests.bench.measures import HEADLINE_SECTIONS, SECTIONS
from tests.bench.targets import HEADLINE, TARGETS, WAYS
from tests.bench.workload import RULES_IN_A_WORKSPACE

COLUMNS = {
    "cpu": "Server CPU, µs",
    "database_cpu": "PostgreSQL CPU, µs",
    "client_cpu": "Client CPU, µs",
    "per_second": "A second",
    "p50": "p50 of a call, µs",
    "ms": "Time, ms",
    "extra_ms": "More than the next check, ms",
    "large_ms": "Large, ms",
    "small_ms": "Small, ms",
    "add_ms": "Adding a user's addresses, ms",
    "remove_ms": "RemoveMember of that user, ms",
    "load_ms": "The load, ms",
    "own_ms": "Slowest check in that workspace, ms",
    "others_ms": "Slowest check in another, ms",
    "member_ms": "A member, ms",
    "catalog_ms": "A tool, ms",
    "shared_ms": "A new `*` role, ms",
    "unshared_ms": "Its removal, ms",
    "ascii_cpu": "ASCII, server CPU, µs",
    "unicode_cpu": "Unicode, server CPU, µs",
    "plain_cpu": "With no group or argument, server CPU, µs",
    "groups_cpu": "With groups and objects, µs",
    "grants_cpu": "With 100 times the grants, µs",
    "user_cpu": "By a user, CPU, µs",
    "key_cpu": "By a key",
    "app_cpu": "By an app token",
    "user_p50": "By a user, p50, µs",
    "key_p50": "By a key",
    "app_p50": "By an app token",
    "unary_off": "Unary, log off, µs",
    "unary_on": "On",
    "stream_off": "32 in flight, off",
    "stream_on": "On",
    "batch_off": "Batches, off",
    "batch_on": "On",
    "megabytes": "Resident, MB",
    "sizes": "Resident after each tenth of the calls, MB",
}
_WITH_SPREAD = {"cpu", "p50", "ms", "extra_ms"}
_IN_DOCS = [field for field in COLUMNS if field not in ("client_cpu", "per_second")]
# The docs show these figures side by side, each under its heading.
_SIDE_BY_SIDE = {
    "checks cpu": "Checks, 32 in flight",
    "unary cpu": "Unary checks, 32 in flight",
    "lists cpu": "Tool lists, 32 in flight",
    "latency cpu": "One check at a time",
    "latency p50": "The same, median wait",
}
_SERVERS_IN_DOCS = (
    "files",
    "sqlite",
    "postgresql",
    "opa",
    "opa-tuned",
    "cerbos",
    "pycasbin",
    "nothing",
)
_OTHERS_IN_DOCS = ("size", "groups", "group-batches", "change", "edit", "memory")
APART = "decisions"  # the section that has a place of its own in the docs
_MARKED = re.compile(r"(<!-- bench:(\w+) -->\n)(.*?)(<!-- /bench -->)", re.DOTALL)


def summarise(lab, trials, samples, not_run, load):
    """All that a run found, as plain values. `samples` are by section, then by server."""
    series = {}
    for section, servers in samples.items():
        for server, rounds in servers.items():
            for field in rounds[0].keys() - {"sizes"}:
                series[f"{section} {server} {field}"] = [r[field] for r in rounds]
            if "database_cpu" in rounds[0]:
                series[f"{section} {server} all_cpu"] = [
                    r["cpu"] + r["database_cpu"] for r in rounds
                ]
    scale = lab.scale
    sizes = asdict(scale) | {
        "usual": scale.workspaces,
        "large": scale.size("large"),
        "big_crowd": scale.crowd * 10,
        "novelties": scale.novelties,
        "hoard": scale.crowd * 2,
        "many_rules": scale.size("large") * RULES_IN_A_WORKSPACE,
        "rules": scale.workspaces * RULES_IN_A_WORKSPACE,
        "few_rules": scale.size("small") * RULES_IN_A_WORKSPACE,
    }
    workload, _ = lab.rich if HEADLINE_SECTIONS.keys() & samples else lab.policy(scale.workspaces)
    mix = Counter(oracle.verdict(workload, check) for check in workload.checks(scale.checks))
    asked = {f"{section} {name}" for section, name in trials}
    packages = {name: version(name) for name in ("rolegate", "grpcio", "pycasbin")}
    return {
        "machine": _machine(),
        "load_before": load,
        "versions": {"Python": platform.python_version()} | packages | lab.versions,
        "scale": asdict(scale),
        "seed": lab.seed,
        "mix": dict(mix.most_common()),
        "not_run": not_run,
        "targets": [
            asdict(target) | {"title": target.title.format(**sizes), "found": target.judge(series)}
            for target in TARGETS
            if target.figure.rpartition(" ")[0] in asked
        ],
        "medians": {name: statistics.median(series[name]) for name in sorted(series)},
        "samples": samples,
    }


def _machine():
    model = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    memory = psutil.virtual_memory().total / 2**30
    return f"{psutil.cpu_count()} cores of {model}, {memory:.0f} GiB, {platform.system()}"


def number(value):
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{digits}f}"


def markdown(results):
    """The whole report, with the targets."""
    sections = (_section(results, name) for name in results["samples"])
    return "\n".join([_run(results), _targets(results), *sections])


def headline(results):
    """Each row has its two figures and their ratio."""
    rows, medians = [], results["medians"]
    targets = {(target["figure"], target["against"]): target for target in results["targets"]}
    for row in HEADLINE:
        target = targets[row.figure, row.against]
        unit = {"ms": "ms", "megabytes": "MB"}.get(row.figure.split()[2], "µs")
        pair = row.figure, row.against
        figures = [f"{number(medians[name])} {unit}" if name in medians else "" for name in pair]
        rows.append([target["title"], *figures, *_judged(target)])
    head = ["Measure", "rolegate", "Against", "Ratio", "Target", "Result"]
    return f"{_table(head, rows)}\n{_run(results)}"


def docs_parts(results):
    """The parts that the docs page has places for."""
    parts = {APART: _decision_log(results)}
    if results["samples"].keys() - {APART}:
        parts |= {
            "run": _run(results),
            "figures": _side_by_side(results),
            "others": _others(results),
            "missed": _missed(results),
        }
    return parts


def fill(page, parts):
    """Replaces what stands between `<!-- bench:NAME -->` and `<!-- /bench -->`."""
    page.write_text(_MARKED.sub(lambda m: m[1] + parts.get(m[2], m[3]) + m[4], page.read_text()))


def _table(head, rows, left=1):
    rule = ["---"] * left + ["---:"] * (len(head) - left)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *rows))


def _run(results):
    scale, versions = results["scale"], results["versions"].items()
    mix = (f"{n / scale['checks']:.0%} `{code}`" for code, n in results["mix"].items())
    lines = [
        f"Machine: {results['machine']}; load average {results['load_before']:.1f} at the start.",
        f"Versions: {', '.join(f'{name} {number}' for name, number in versions)}.",
        f"Scale: {scale['workspaces']:,} workspaces, {scale['checks']:,} checks a pass, "
        f"{scale['rounds']} rounds, seed {results['seed']}.",
        f"Answers: {', '.join(mix)}.",
        *(f"Not run: {name}, since {why}." for name, why in results["not_run"].items()),
    ]
    return "".join(f"- {line}\n" for line in lines)


def _targets(results):
    rows = [[target["title"], *_judged(target)] for target in results["targets"]]
    return _table(["Measure", "Measured", "Target", "Result"], rows)


def _judged(target):
    found, bound, unit = target["found"], target["bound"], target["unit"]
    measured = f"{number(found['value'])}{unit}" if found else "not run"
    goal = result = ""
    if bound is not None:
        goal = f"at {'least' if target['cheaper'] else 'most'} {bound:g}{unit}"
    if found and bound is not None:
        miss = abs(found["value"] / bound - 1)
        result = "met" if found["met"] else f"**missed** by {max(miss, 0.01):.0%}"
    return measured, goal, result


def _missed(results):
    """The targets that were missed, but for those that another table of the docs shows."""
    shown = {(row.figure, row.against) for row in HEADLINE}
    rows = [
        [target["title"], *_judged(target)[:2]]
        for target in results["targets"]
        if target["found"]
        and target["found"]["met"] is False
        and (target["figure"], target["against"]) not in shown
        and not target["figure"].startswith(APART)
    ]
    return _table(["Measure", "Measured", "Target"], rows)


def _side_by_side(results):
    def row(label, server, prefix=""):
        pairs = map(str.split, _SIDE_BY_SIDE)
        found = (results["medians"].get(f"{s} {server} {prefix}{field}") for s, field in pairs)
        return [label, *("" if value is None else number(value) for value in found)]

    rows = []
    for server in _SERVERS_IN_DOCS:
        rows.append(row(SERVERS[server], server))
        if server == "postgresql":
            rows.append(row("PostgreSQL itself", server, "database_"))
    return _table(["Server", *_SIDE_BY_SIDE.values()], rows)


def _decision_log(results):
    found = {t["figure"]: t["found"] for t in results["targets"]}
    rows, servers = [], results["samples"][APART]
    for server in servers:
        for way, words in WAYS.items():
            name = f"{APART} {server} {way}"
            times = [number(results["medians"][f"{name}_{state}"]) for state in ("off", "on")]
            ratios = [found.get(f"{name}_{field}") for field in ("on", "on_all")]
            cells = [f"{ratio['value']:.2f}×" if ratio else "" for ratio in ratios]
            rows.append([SERVERS[server], words, *times, *cells])
    head = ["Server", "Checks", "Log off, µs", "Log on, µs", "Ratio", "With PostgreSQL's CPU"]
    kept = max(sample["rows"] for rounds in servers.values() for sample in rounds)
    return (
        f"{_table(head, rows, left=2)}\n{results['machine']}; load average "
        f"{results['load_before']:.1f} at the start; {results['scale']['rounds']} rounds, "
        f"in which the table grew to {kept:,} rows.\n"
    )


def _section(results, name):
    return f"### {SECTIONS[name].title}\n\n{_table(*_rows(results, name, COLUMNS, spread=True))}"


def _others(results):
    """A row for each server of each section."""
    rows = []
    for name in _OTHERS_IN_DOCS:
        (_, *head), some = _rows(results, name, _IN_DOCS, spread=False)
        for place, (server, *cells) in enumerate(some):
            figures = ". ".join(f"{words}: {cell}" for words, cell in zip(head, cells, strict=True))
            rows.append(["" if place else SECTIONS[name].title, server, figures])
    return _table(["Measure", "Server", "Figures"], rows, left=3)


def _rows(results, name, columns, spread):
    servers, scale = results["samples"][name], Scale(**results["scale"])
    fields = [field for field in columns if any(field in rounds[0] for rounds in servers.values())]
    rows = []
    for server, rounds in servers.items():
        label = SERVERS[server]
        if name in ("size", "change", "edit"):
            label += f", {scale.size(server):,} workspaces"
        rows.append([label, *(_cell(field, rounds, spread) for field in fields)])
    return ["Server", *(COLUMNS[field] for field in fields)], rows


def _cell(field, rounds, spread):
    if field not in rounds[0]:
        return ""
    values = [sample[field] for sample in rounds]
    if field == "sizes":
        return ", ".join(map(number, values[0]))
    cell = number(statistics.median(values))
    if spread and field in _WITH_SPREAD and len(values) > 1:
        cell += f" ({number(min(values))}–{number(max(values))})"
    return cell
