"""Times every list, search, question, page and review at the usual size and at ten times that.

    python -m tests.bench.scaling [--store postgresql] [--only WORDS…] [--write-docs]

Each size has a database, a `rolegate serve` and a site of its own, and the two take turns. A
request is timed by itself, and straight after a change to the rules. It is then sent while a second
connection makes one check after another. For a page, those checks pass through the site's event
loop too. A wait is the median of up to five rounds. Every answer is verified.
"""

import argparse
import gc
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from httpx2 import TimeoutException

from rolegate.client import Unavailable
from tests.bench import page
from tests.bench.oracle import WrongAnswer
from tests.bench.report import machine, number, table
from tests.bench.scaling.company import Company
from tests.bench.scaling.deployment import Deployment, database_of
from tests.bench.scaling.rows import rows
from tests.support.postgres import Postgres
from tests.support.processes import ROOT

STORES = {"sqlite": "SQLite", "postgresql": "PostgreSQL"}
SIZES = {"full": (2000, 20_000), "quick": (400, 4000), "tiny": (200, 400)}
ROW_SECONDS = (1, 1, 1, 0.3, 0.3)  # for each round: the time after which a row goes without it
NOISE = 5  # ms: a smaller difference between the sizes does not count as growth
SLOW = 200  # ms: the manual shows each request that grows to this
DOUBTED = 25  # ms: a slower check is measured again, since one sample may be noise
# The manual shows these too.
ALWAYS_SHOWN = (
    "ListMembers, first page",
    "ListMembers, a search that finds one",
    "ListObjects, last page",
    "ListHistory, first page",
    "ListHistory, one person's",
    "WhoCan, now, most people",
    "SCIM Users, by userName",
    "Page: Members",
    "Page: Members, a search that finds one",
    "Page: A person",
    "Page: Everyone's group",
    "Page: Activity",
    "Page: Keys and apps",
    "Page: Why?",
    "Review: a person's roles",
)


class Figures(NamedTuple):
    """In ms."""

    wait: float
    cpu: float
    after_change: float
    slowest_check: float


def verified(deployment, row, answer, *figures):
    if (found := row.read(answer)) != row.expected:
        size = deployment.company.size
        raise WrongAnswer(f"{row.title}, with {size:,} people: {found}, not {row.expected}")
    return figures


def warm_up(deployment, row):
    """A process compiles its templates and queries on first use."""
    verified(deployment, row, row.prepare()())
    return {}


def alone(deployment, row):
    wait, cpu = verified(deployment, row, *deployment.timed(row.prepare()))
    deployment.change()
    after_change, _ = verified(deployment, row, *deployment.timed(row.prepare()))
    return {"wait": wait, "cpu": cpu, "after_change": after_change}


def beside_checks(deployment, row):
    send = row.prepare()
    deployment.change()
    (slowest,) = verified(deployment, row, *deployment.slowest_check(send, row.is_page))
    return {"slowest_check": slowest}


def medians(pairs, sample, most_rounds=None):
    """Returns each size's figures, or none if a request timed out."""
    rounds, started = [], time.monotonic()
    gc.disable()  # a collection in this process would count as a wait
    try:
        for seconds in ROW_SECONDS[:most_rounds]:
            if time.monotonic() < started + seconds:
                rounds.append([sample(*pair) for pair in pairs])
    except (Unavailable, TimeoutException):
        return []
    finally:
        gc.enable()
    sizes = zip(*rounds, strict=True)
    return [{name: median(one[name] for one in taken) for name in taken[0]} for taken in sizes]


def measure(deployments, only):
    """Returns each row's figures at each size, by title. They are empty if it timed out."""
    chosen = {
        each[0].title: list(zip(deployments, each, strict=True))
        for each in zip(*map(rows, deployments), strict=True)
        if not only or any(words.casefold() in each[0].title.casefold() for words in only)
    }
    waits, results = {}, {}
    for title, pairs in chosen.items():
        say(f"timing {title}")
        warmed = medians(pairs, warm_up, 1)
        waits[title] = warmed and medians(pairs, alone)
    # This comes last, since a service that has met two callers at once holds each to a share.
    for title, pairs in chosen.items():
        checks = waits[title] and medians(pairs, beside_checks, 1)
        if any(one["slowest_check"] > DOUBTED for one in checks):
            checks = medians(pairs, beside_checks, 3)
        results[title] = [Figures(**a, **b) for a, b in zip(waits[title], checks, strict=False)]
        say(" | ".join(cells(title, results[title], True)))
    return results


def say(words):
    print(words, file=sys.stderr, flush=True)


def grows(figures):
    """Returns whether the wait more than doubles."""
    return not figures or figures[1].wait > max(2 * figures[0].wait, figures[0].wait + NOISE)


def cells(title, figures, with_cpu):
    if not figures:
        return [title, "", "timed out", *[""] * (3 + with_cpu)]
    usual, large = figures
    fields = ["after_change", "slowest_check"] + ["cpu"] * with_cpu
    pairs = (" / ".join(number(getattr(one, f)) for one in figures) for f in fields)
    return [title, number(usual.wait), number(large.wait), f"{large.wait / usual.wait:.1f}", *pairs]


def markdown(results, sizes, store, *, whole):
    """Returns every row with its CPU, or else the manual's rows."""
    head = ["Request", *(f"{size:,} people, ms" for size in sizes), "Ratio"]
    head += ["After a change, ms", "Slowest check, ms"] + ["CPU, ms"] * whole
    growing = [title for title, figures in results.items() if grows(figures)]
    slow = [title for title in growing if not results[title] or results[title][1].wait >= SLOW]
    shown = results if whole else [t for t in results if t in ALWAYS_SHOWN or t in slow]
    body = [cells(title, results[title], whole) for title in shown]
    checks = [figures[1].slowest_check for figures in results.values() if figures]
    return (
        f"{table(head, body)}\nOf {len(results)} requests, {len(growing)} grow, and {len(slow)} of "
        f"those to {SLOW} ms or more. In the larger workspace, the slowest check\nbeside a request "
        f"took {number(median(checks))} ms in the median, and {number(max(checks))} ms at most. "
        f"Measured with {STORES[store]}, on {machine()}.\n"
    )


def run(scale, out, write_docs, store="sqlite", only=(), keep=None):
    sizes = SIZES[scale]
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if store == "postgresql" else None
        deployments = []
        for company in map(Company, sizes):
            say(f"preparing {company.size:,} people")
            home = Path(stack.enter_context(TemporaryDirectory()))
            url = database_of(company, home, postgres, keep)
            deployments.append(
                stack.enter_context(Deployment(company, home, url, postgres)).start()
            )
        results = measure(deployments, only)
    out.mkdir(parents=True, exist_ok=True)
    (out / f"scaling-{store}.md").write_text(markdown(results, sizes, store, whole=True))
    summary = markdown(results, sizes, store, whole=False)
    if write_docs:
        page.write({"lists": summary})
    print(summary)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", choices=SIZES, default="full")
    parser.add_argument("--store", choices=STORES, default="sqlite")
    parser.add_argument("--only", nargs="+", metavar="WORDS", help="rows with any in their titles")
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps the databases for later runs"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "dist/bench", help="for the results")
    parser.add_argument("--write-docs", action="store_true", help="update the performance page")
    options = parser.parse_args()
    if options.write_docs and (options.only or options.scale != "full"):
        parser.error("--write-docs needs every row, at full scale")
    # Servers start while gRPC channels are open, and they exec at once.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        run(**vars(options))
    except WrongAnswer as error:
        sys.exit(f"Wrong answer: {error}")


if __name__ == "__main__":
    main()
