"""Times every list, search, question, page and review at the usual size and at ten times that.

    python -m tests.bench.scaling [--store postgresql] [--only WORDS…] [--write-docs]

Each size has a database, a `rolegate serve` and a site of its own, and the two take turns. A round
sends a request three times: by itself, straight after a change to the rules, and after another
change while a second connection makes one check after another. For a page, those checks pass
through the site's event loop too. A figure is the median of the rounds. Every answer is verified.
"""

import argparse
import math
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
ROUNDS = 5
ROW_SECONDS = 2  # after which a row gets no further round
NOISE = 5  # ms: a smaller difference between the sizes does not count as growth
# The manual shows these, and whichever others grow.
ALWAYS_SHOWN = (
    "ListMembers, first page",
    "ListObjects, last page",
    "SCIM Users, by userName",
    "Page: Members",
    "Page: Members, a search that finds one",
    "Page: Everyone's group",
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


TIMED_OUT = Figures(*[math.inf] * 4)


def one_round(deployment, row, is_first):
    def verified(answer, *figures):
        if (found := row.read(answer)) != row.expected:
            size = deployment.company.size
            raise WrongAnswer(f"{row.title}, with {size:,} people: {found}, not {row.expected}")
        return figures

    try:
        if is_first:  # a process compiles its templates and queries on first use
            row.prepare()()
        wait, cpu = verified(*deployment.timed(row.prepare()))
        deployment.change()
        after_change, _ = verified(*deployment.timed(row.prepare()))
        deployment.change()
        (slowest_check,) = verified(*deployment.slowest_check(row.prepare(), row.is_page))
    except (Unavailable, TimeoutException):
        return TIMED_OUT
    return Figures(wait, cpu, after_change, slowest_check)


def measure(deployments, only):
    """Yields each row's title, and its figures at each size."""
    for each in zip(*map(rows, deployments), strict=True):
        title, pairs = each[0].title, list(zip(deployments, each, strict=True))
        if only and not any(words.casefold() in title.casefold() for words in only):
            continue
        rounds, started = [], time.monotonic()
        while len(rounds) < ROUNDS and time.monotonic() < started + ROW_SECONDS:
            rounds.append([one_round(*pair, not rounds) for pair in pairs])
        sizes = zip(*rounds, strict=True)
        yield title, [Figures(*map(median, zip(*taken, strict=True))) for taken in sizes]


def grows(usual, large):
    """Returns whether a wait more than doubles."""
    waits = zip(usual._replace(cpu=0), large._replace(cpu=0), strict=True)
    return large == TIMED_OUT or any(more > max(2 * less, less + NOISE) for less, more in waits)


def cells(title, usual, large, with_cpu):
    if TIMED_OUT in (usual, large):
        waits = ("timed out" if one == TIMED_OUT else number(one.wait) for one in (usual, large))
        return [title, *waits, *[""] * (3 + with_cpu)]
    fields = ["after_change", "slowest_check"] + ["cpu"] * with_cpu
    pairs = (" / ".join(number(getattr(one, f)) for one in (usual, large)) for f in fields)
    return [title, number(usual.wait), number(large.wait), f"{large.wait / usual.wait:.1f}", *pairs]


def markdown(results, sizes, store, *, whole):
    """Returns every row with its CPU, or else the manual's rows."""
    head = ["Request", *(f"{size:,} people, ms" for size in sizes), "Ratio"]
    head += ["After a change, ms", "Slowest check, ms"] + ["CPU, ms"] * whole
    growing = [title for title, figures in results.items() if grows(*figures)]
    shown = results if whole else [t for t in results if t in ALWAYS_SHOWN or t in growing]
    body = [cells(t + " (grows)" * (t in growing), *results[t], whole) for t in shown]
    return (
        f"{table(head, body)}\nOf {len(results)} requests, {len(growing)} grow. "
        f"Measured with {STORES[store]}, on {machine()}.\n"
    )


def run(scale, out, write_docs, store="sqlite", only=(), keep=None):
    sizes, results = SIZES[scale], {}
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if store == "postgresql" else None
        deployments = []
        for company in map(Company, sizes):
            print(f"preparing {company.size:,} people", file=sys.stderr, flush=True)
            home = Path(stack.enter_context(TemporaryDirectory()))
            url = database_of(company, home, postgres, keep)
            deployments.append(
                stack.enter_context(Deployment(company, home, url, postgres)).start()
            )
        for title, figures in measure(deployments, only):
            results[title] = figures
            print(*cells(title, *figures, True), sep=" | ", file=sys.stderr, flush=True)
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
