"""Turns the results of a run into the gateway's tables on the performance page."""

from operator import truediv
from statistics import median

from tests.bench.gateway.measures import GATEWAY, LISTING, LOADS, ROLES, WAYS, key
from tests.bench.gateway.passes import LARGE, SMALL
from tests.bench.gateway.relays import BRIDGES
from tests.bench.gateway.server import NEW, OLD
from tests.bench.report import number, table

TARGET = 0.5  # the gateway's CPU, as a part of the cheapest bridge's
_LISTS = {"start": "The gateway's first", "first": "Another person's first", "later": "A later one"}


def tables(results):
    """Returns each table's text, by its name on the page."""
    samples = results["samples"]
    return {
        "gateway": f"{_against_bridges(results, 'cpu')}\n{_set_up(results)}",
        "gateway-latency": _against_bridges(results, "p50"),
        "gateway-calls": _other_calls(samples),
        "gateway-lists": _lists(results),
        "gateway-stdio": _stdio(samples),
        "gateway-memory": _memory(results),
    }


def _values(samples, trial, field):
    return [sample[field] for sample in samples[trial]]


def _ratio(figures, baselines):
    return median(map(truediv, figures, baselines))


def _against_bridges(results, field):
    samples, rows = results["samples"], []
    bridges = [name for name in BRIDGES if name in results["megabytes"]]
    for revision in (OLD, NEW):
        for size, in_flight in LOADS:
            ours = _values(samples, key(revision, size, in_flight, GATEWAY), field)
            row, theirs = [revision, size, str(in_flight), number(median(ours))], []
            for name in bridges:
                has_it = revision in BRIDGES[name].revisions
                trial = key(revision if has_it else OLD, size, in_flight, name)
                theirs.append(_values(samples, trial, field))
                row.append(
                    number(median(theirs[-1])) if has_it else f"({number(median(theirs[-1]))})"
                )
            ratio = round(_ratio(ours, min(theirs, key=median)), 2) if theirs else None
            is_missed = ratio and field == "cpu" and ratio > TARGET
            rows.append([*row, f"{ratio:.2f}{', missed' if is_missed else ''}" if ratio else ""])
    titles = (BRIDGES[name].title for name in bridges)
    return table(["Revision", "Message", "In flight", "rolegate", *titles, "Ratio"], rows, left=2)


def _set_up(results):
    size, versions = results["size"], results["versions"].items()
    lines = [
        f"Machine: {results['machine']}; load average {results['load_before']:.1f} at the start.",
        f"Versions: {', '.join(f'{name} {version}' for name, version in versions)}.",
        f"Scale: {size['calls']} small or {size['calls'] // 5} large calls a pass, "
        f"{size['rounds']} rounds.",
        *(f"Not run: {name}, since {why}." for name, why in results["not_run"].items()),
    ]
    return "".join(f"- {line}\n" for line in lines)


def _other_calls(samples):
    plain, rows = key(OLD, SMALL, 1, GATEWAY), []
    for trial, title in ({plain: "By a key, to a server on stdio"} | WAYS).items():
        if trial not in samples:
            continue
        cpu, waits = (_values(samples, trial, field) for field in ("cpu", "p50"))
        ratio = _ratio(cpu, _values(samples, plain, "cpu"))
        rows.append([title, number(median(cpu)), f"{ratio:.2f}", number(median(waits))])
    return table(["A small call", "CPU, µs", "Ratio to the first", "Latency, µs"], rows)


def _lists(results):
    size, samples = results["size"], results["samples"]
    rows = [
        [
            f"{words}, {title.lower()} allowed",
            *(number(median(_values(samples, key(which, role), f)) / 1000) for f in ("cpu", "p50")),
        ]
        for which, words in _LISTS.items()
        for role, title in ROLES.items()
        if key(which, role) in samples
    ]
    what = f"A list of {size['servers'] * size['tools']:,} tools on {size['servers']} servers"
    return table([what, "CPU, ms", "Latency, ms"], rows)


def _stdio(samples):
    rows = []
    for size in (SMALL, LARGE):
        direct, proxied = (key("stdio", size, proxied) for proxied in (False, True))
        columns = (direct, "p50"), (proxied, "p50"), (proxied, "cpu")
        rows.append([size, *(number(median(_values(samples, *column))) for column in columns)])
    head = ["Message", "Latency with no proxy, µs", "With the proxy, µs", "The proxy's CPU, µs"]
    return table(head, rows)


def _memory(results):
    size = results["size"]
    titles = {
        GATEWAY: "The gateway",
        LISTING: f"The gateway with {size['servers']} servers",
        "proxy": "The proxy on stdio",
    } | {name: bridge.title for name, bridge in BRIDGES.items()}
    found = results["megabytes"]
    rows = [[title, number(found[name])] for name, title in titles.items() if name in found]
    return table(["Process", "Resident memory after the run, MB"], rows)
