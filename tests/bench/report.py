"""Summarises a run, and writes its full report in Markdown: every figure, and the targets."""

import platform
import re
import statistics
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil

from tests.bench import forms, oracle
from tests.bench.lab import SERVERS, Scale
from tests.bench.measures import HEADLINE_SECTIONS, SECTIONS
from tests.bench.targets import TARGETS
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
    **{f"{form}_{n}": f"{form}, {n:,}, µs" for form in forms.FORMS for n in forms.SIZES},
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


def summarise(lab, trials, samples, not_run, load):
    """Returns the run's results, ready for JSON. `samples` is keyed by section, then by server."""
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
        "machine": machine(),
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


def machine():
    model = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    memory = psutil.virtual_memory().total / 2**30
    return f"{psutil.cpu_count()} cores of {model}, {memory:.0f} GiB, {platform.system()}"


def number(value):
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{digits}f}"


def markdown(results):
    sections = (_section(results, name) for name in results["samples"])
    return "\n".join([set_up(results) + _answers(results), _targets(results), *sections])


def table(head, rows, left=1):
    rule = ["---"] * left + ["---:"] * (len(head) - left)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, rule, *rows))


def set_up(results):
    """Returns a list that says on what, and at what scale, the run was made."""
    scale, versions = results["scale"], results["versions"].items()
    lines = [
        f"Machine: {results['machine']}; load average {results['load_before']:.1f} at the start.",
        f"Versions: {', '.join(f'{name} {number}' for name, number in versions)}.",
        f"Scale: {scale['workspaces']:,} workspaces, {scale['checks']:,} checks a pass, "
        f"{scale['rounds']} rounds, seed {results['seed']}.",
        *(f"Not run: {name}, since {why}." for name, why in results["not_run"].items()),
    ]
    return "".join(f"- {line}\n" for line in lines)


def _answers(results):
    mix = (f"{n / results['scale']['checks']:.0%} `{code}`" for code, n in results["mix"].items())
    return f"- Answers: {', '.join(mix)}.\n"


def _targets(results):
    rows = [[target["title"], *_judged(target)] for target in results["targets"]]
    return table(["Measure", "Measured", "Target", "Result"], rows)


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


def _section(results, name):
    servers, scale = results["samples"][name], Scale(**results["scale"])
    fields = [field for field in COLUMNS if any(field in rounds[0] for rounds in servers.values())]
    rows = []
    for server, rounds in servers.items():
        label = SERVERS[server]
        if name in ("size", "change", "edit"):
            label += f", {scale.size(server):,} workspaces"
        rows.append([label, *(_cell(field, rounds) for field in fields)])
    head = ["Server", *(COLUMNS[field] for field in fields)]
    return f"### {SECTIONS[name].title}\n\n{table(head, rows)}"


def _cell(field, rounds):
    if field not in rounds[0]:
        return ""
    values = [sample[field] for sample in rounds]
    if field == "sizes":
        return ", ".join(map(number, values[0]))
    cell = number(statistics.median(values))
    if field in _WITH_SPREAD and len(values) > 1:
        cell += f" ({number(min(values))}–{number(max(values))})"
    return cell
