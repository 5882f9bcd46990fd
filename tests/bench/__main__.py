"""Measures rolegate against its peers. docs/reference/performance.md has the method."""

import argparse
import asyncio
import gc
import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from tests.bench import page, report, scim
from tests.bench.chart import chart
from tests.bench.flood import __main__ as flood
from tests.bench.gateway import __main__ as gateway
from tests.bench.lab import SCALES, SERVERS, Lab
from tests.bench.measures import HEADLINE_SECTIONS, SECTIONS
from tests.bench.oracle import WrongAnswer
from tests.bench.programs import NotInstalled
from tests.bench.scaling import __main__ as scaling
from tests.bench.targets import HEADLINE, TARGETS
from tests.support.processes import ROOT

STARTED = time.monotonic()
FEWER_ROUNDS = 7  # for all but the headline


def say(words):
    print(f"{time.monotonic() - STARTED:4.0f} s  {words}", file=sys.stderr, flush=True)


def plan(sections, servers):
    """(section, server) for what was asked, and for whatever its targets are compared against."""
    asked = {(s, name) for s in sections for name in SECTIONS[s].servers.split() if name in servers}
    for target in TARGETS:
        if target.against and tuple(target.figure.split()[:2]) in asked:
            asked.add(tuple(target.against.split()[:2]))
    every = ((s, name) for s, section in SECTIONS.items() for name in section.servers.split())
    return [(s, name) for s, name in every if (s, name) in asked and name in servers]


def headline_plan():
    asked = {tuple(name.split()[:2]) for row in HEADLINE for name in (row.figure, row.against)}
    return [t for t in plan(SECTIONS, SERVERS) if t in asked or t[0] in HEADLINE_SECTIONS]


async def run(trials, scale, seed, repeats=1):
    """A section that is not in rounds is measured `repeats` times, at the end."""
    load, samplers, not_run = os.getloadavg()[0], {}, {}
    async with Lab(scale, seed) as lab:
        for section, name in trials:
            say(f"preparing {section}: {name}")
            try:
                samplers[section, name] = await SECTIONS[section].measure(lab, name)
            except NotInstalled as reason:
                not_run[SERVERS[name]] = str(reason)
            # Or the client would be charged for collections that walk the workloads.
            gc.collect()
            gc.freeze()

        taken = {trial: [] for trial in samplers}
        in_rounds = [trial for trial in samplers if SECTIONS[trial[0]].in_rounds]
        for number in range(scale.rounds if in_rounds else 0):
            say(f"round {number + 1} of {scale.rounds}")
            await lab.start_round()
            for trial in reversed(in_rounds) if number % 2 else in_rounds:
                taken[trial].append(await samplers[trial]())
        for section, name in [trial for trial in samplers if trial not in in_rounds] * repeats:
            say(f"measuring {section}: {name}")
            taken[section, name].append(await samplers[section, name]())
        samples = {}
        for (section, name), rounds in taken.items():
            samples.setdefault(section, {})[name] = rounds
        return report.summarise(lab, trials, samples, not_run, load)


def read_options():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    for flag, names in (("--sections", SECTIONS), ("--servers", SERVERS)):
        words = f"any of: {', '.join(names)}"
        parser.add_argument(flag, nargs="+", choices=names, metavar="NAME", help=words)
    parser.add_argument("--headline", action="store_true", help="only the headline table")
    parser.add_argument("--scale", choices=SCALES, default="full")
    parser.add_argument("--rounds", type=int, help="instead of the scale's own number")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--out", type=Path, default=ROOT / "dist/bench", help="a folder for the results"
    )
    parser.add_argument(
        "--write-docs", action="store_true", help="fill in docs/reference/performance.md"
    )
    options = parser.parse_args()
    if options.headline and (options.sections or options.servers):
        parser.error("--headline chooses its own sections and servers")
    part = options.servers or not page.ALONE.issuperset(options.sections or ())
    if options.write_docs and (part or options.scale != "full"):
        alone = " or ".join(sorted(page.ALONE))
        parser.error(f"--write-docs needs full scale, and a whole run, --headline, {alone}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def headline(scale, options):
    results = asyncio.run(run(headline_plan(), scale, options.seed, min(scale.rounds, 3)))
    save(results, options.out / "headline")
    table = page.headline(results)
    if options.write_docs:
        page.write({"headline": table})
    print(table)
    return results["medians"]


def details(sections, scale, options, headline_medians=()):
    results = asyncio.run(run(plan(sections, options.servers or SERVERS), scale, options.seed))
    save(results, options.out / "results")
    (options.out / "results.svg").write_text(chart(results["medians"] | dict(headline_medians)))
    if options.write_docs:
        page.write(page.details(results))
    print(report.markdown(results))


def save(results, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".md").write_text(report.markdown(results))
    path.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    say(f"wrote {path}.md and .json")


def main():
    options = read_options()
    # Servers start while gRPC channels are open, and they exec at once.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    scale = SCALES[options.scale]
    scale = replace(scale, rounds=options.rounds or scale.rounds)
    try:
        if options.sections or options.servers:
            details(options.sections or SECTIONS, scale, options)
            return
        medians = headline(scale, options)
        if not options.headline:
            fewer = replace(scale, rounds=options.rounds or min(scale.rounds, FEWER_ROUNDS))
            others = [name for name in SECTIONS if name not in HEADLINE_SECTIONS]
            details(others, fewer, options, medians)
            say("measuring SCIM")
            scim.run(scale, options.seed, options.out, options.write_docs)
            say("measuring the gateway")
            gateway.run(options.scale, options.out, options.write_docs)
            say("measuring lists and pages")
            scaling.run(options.scale, options.out, options.write_docs)
            if options.scale == "full":
                say("measuring floods")
                flood.run(options.out, options.write_docs)
    except WrongAnswer as error:
        sys.exit(f"Wrong answer: {error}")


if __name__ == "__main__":
    main()
