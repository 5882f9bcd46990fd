"""How long the command takes to start."""

import statistics
import sys
import time
from pathlib import Path

from tests.bench.oracle import expect
from tests.bench.programs import output

COMMANDS = {
    "help": [Path(sys.executable).with_name("rolegate"), "--help"],
    "typer": [sys.executable, "-c", "import typer"],
}


async def start_time(_, name):
    def once():
        started = time.perf_counter()
        printed = output(*COMMANDS[name], PYTHONDONTWRITEBYTECODE="")
        spent = time.perf_counter() - started
        expect("serve" in printed, name == "help")
        return spent * 1000

    async def sample():
        return {"ms": statistics.median(once() for _ in range(3))}

    once()  # which compiles the source
    return sample
