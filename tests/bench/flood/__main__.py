"""Floods the service and the gateway in each way in turn, and times what others ask meanwhile.

It exits 1 if any of their requests fails, or if their median wait more than doubles.
"""

import argparse
import asyncio
import os
import sys
from pathlib import Path
from statistics import median

from tests.bench import page
from tests.bench.flood import gateway, service, timing
from tests.bench.report import machine, number, table
from tests.support.processes import ROOT

TARGETS = {"service": service, "gateway": gateway}
STORES = {"sqlite": "SQLite", "postgres": "pgbouncer"}


def summary(target, by_store):
    """Returns the manual's table, which has each flood's ratios with every store."""
    probes, rows = target.JUDGED, []
    for outcomes in zip(*by_store.values(), strict=True):
        rates = (number(each.answers[""] / each.seconds) for each in outcomes)
        ratios = (each.ratio(probe) for each in outcomes for probe in probes)
        marked = (f"{ratio:.1f}" + ", missed" * (ratio > timing.WITHIN) for ratio in ratios)
        rows.append([outcomes[0].flood, " / ".join(rates), *marked])
    quiet = (median(e.median(p, False) for e in each) for each in by_store.values() for p in probes)
    rows.append(["The quiet wait, ms", "", *map(number, quiet)])
    head = ["Flood", "Its answers a second"]
    head += [f"{probe.capitalize()}, {STORES[store]}" for store in by_store for probe in probes]
    outcomes = [each for some in by_store.values() for each in some]
    timed = sum(len(waits) for each in outcomes for waits in each.waits.values())
    failed = sum(each.failures.total() for each in outcomes)
    return (
        f"{table(head, rows)}\nOf the others' {timed + failed:,} requests, {failed or 'none'} "
        f"failed. Measured on {machine()}.\n"
    )


def run(out, write_docs, targets=TARGETS, stores=STORES, only="", **phases):
    """Returns whether the others were served well throughout."""
    holds, report = True, []
    for name in targets:
        target = TARGETS[name]
        by_store = {store: asyncio.run(target.measure(store, only, **phases)) for store in stores}
        for store, outcomes in by_store.items():
            report.append(f"{target.STORES[store]}\n\n{timing.table(outcomes, target.SHOWN)}\n")
            print(report[-1], flush=True)
            holds &= all(outcome.holds(target.JUDGED) for outcome in outcomes)
        if write_docs:
            page.write({f"flood-{name}": summary(target, by_store)})
    out.mkdir(parents=True, exist_ok=True)
    (out / "floods.md").write_text("\n".join(report))
    return holds


def main():
    parser = argparse.ArgumentParser("python -m tests.bench.flood", description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--only", default="", help="words of the floods' names, with commas")
    parser.add_argument("--seconds", type=float, default=timing.SECONDS, help="of each phase")
    parser.add_argument("--out", type=Path, default=ROOT / "dist/bench", help="for the results")
    parser.add_argument("--write-docs", action="store_true", help="update the performance page")
    options = parser.parse_args()
    if options.write_docs and (options.only or options.stores != STORES):
        parser.error("--write-docs needs every flood and every store")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children exec at once
    sys.exit(0 if run(**vars(options)) else 1)


if __name__ == "__main__":
    main()
