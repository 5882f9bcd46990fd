"""Measures `rolegate validate` on a folder, and on one ten times as large.

    python -m tests.bench.validate [--rules 100000] [--runs 3] [--write-docs]

It reports the CPU time of the whole command, start-up included, as the best of the runs.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

from tests.bench import page
from tests.bench.report import table
from tests.support.policies import copy_shipped
from tests.support.processes import ROLEGATE, clean_env

MOST_GROWTH = 12


def lines():
    """Workspaces of 20 members, each with a role and an address, and one role of their own."""
    for number in count():
        workspace = f"workspace-{number}"
        yield "roles.csv", ("p", "role:Support", workspace, "emails:send")
        yield "roles.csv", ("g", "role:Support", "role:Viewer", workspace)
        for member in range(20):
            user = f"user-{number}-{member}@example.org"
            role = ("Admin", "Member", "Viewer", "Support")[member % 4]
            address = f"box{member}@w{number}.example"
            yield "roles.csv", ("g", user, f"role:{role}", workspace)
            yield "addresses.csv", ("p", user, workspace, address, "write")


def write_folder(path, rules, form):
    copy_shipped(path)
    with (path / "roles.csv").open("a") as roles, (path / "addresses.csv").open("a") as addresses:
        for name, cells in islice(lines(), rules):
            (roles if name == "roles.csv" else addresses).write(form(cells))


FORMS = {
    "clean": lambda cells: ", ".join(cells) + "\n",
    "spreadsheet": lambda cells: ";".join(f'"{cell}"' for cell in cells) + ";\r\n",
}


def measure(path, rules):
    """CPU seconds and peak megabytes."""
    command = [*ROLEGATE, "validate", "--policies", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_env()) as process:
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert report["valid"] and report["rules"] >= rules, report
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return usage.ru_utime + usage.ru_stime, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rules", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--write-docs", action="store_true", help="update the performance page")
    options = parser.parse_args()
    print(f"Python {platform.python_version()} on {platform.machine()}, best of {options.runs}")
    growths, rows = [], []
    for name, form in FORMS.items():
        seconds = []
        for rules in (options.rules, options.rules * 10):
            with tempfile.TemporaryDirectory() as folder:
                write_folder(Path(folder), rules, form)
                cpu, memory = min(measure(folder, rules) for _ in range(options.runs))
            seconds.append(cpu)
            if name == "clean":
                rows.append([f"{rules:,}", f"{cpu:.1f}", f"{memory:.0f}"])
            print(f"{name:12} {rules:>10,} rules {cpu:7.2f} s {memory:6.0f} MB", flush=True)
        growths.append(seconds[1] / seconds[0])
        print(f"{name:12} ten times the rules take {growths[-1]:.1f} times as long")
    if options.write_docs:
        page.write({"validate": table(["Rules", "CPU, s", "Peak memory, MB"], rows, left=0)})
    return 0 if max(growths) <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
