"""Measures the gateway against bridges that check nothing, and then by itself.

    python -m tests.bench.gateway [--scale quick] [--write-docs]

The variables SUPERGATEWAY, NPM_MCP_PROXY and PYPI_MCP_PROXY name the bridges' programs.
docs/reference/performance.md has the method, and the versions to install.
"""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

from tests.bench import page
from tests.bench.gateway.measures import SIZES, Run
from tests.bench.gateway.tables import tables
from tests.bench.lab import SCALES, Lab
from tests.bench.oracle import WrongAnswer
from tests.support.processes import ROOT


async def measure(scale):
    async with Lab(SCALES[scale], seed=1) as lab:
        return await Run(lab, SIZES[scale]).measure()


def run(scale, out, write_docs):
    results = asyncio.run(measure(scale))
    parts = tables(results)
    out.mkdir(parents=True, exist_ok=True)
    (out / "gateway.md").write_text("\n".join(parts.values()))
    (out / "gateway.json").write_text(json.dumps(results, indent=1) + "\n")
    if write_docs:
        page.write(parts)
    print(*parts.values(), sep="\n")


def main():
    parser = argparse.ArgumentParser("python -m tests.bench.gateway", None, __doc__.splitlines()[0])
    parser.add_argument("--scale", choices=SIZES, default="full")
    parser.add_argument("--out", type=Path, default=ROOT / "dist/bench", help="for the results")
    parser.add_argument("--write-docs", action="store_true", help="update the performance page")
    options = parser.parse_args()
    if options.write_docs and options.scale != "full":
        parser.error("--write-docs needs full scale")
    # Servers start while gRPC is loaded, and they exec at once.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    try:
        run(options.scale, options.out, options.write_docs)
    except WrongAnswer as error:
        sys.exit(f"Wrong answer: {error}")


if __name__ == "__main__":
    main()
