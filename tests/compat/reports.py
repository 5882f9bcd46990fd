"""`reports.py COMMANDS` prints each one's exit code and JSON, by the rolegate that it imports."""

import json
import sys

import rolegate
from tests.cli.in_process import run


def reports(commands):
    ran = {command: run(*command.split(), "--json") for command in commands}
    return {command: [each.code, each.json] for command, each in ran.items()}


if __name__ == "__main__":
    print(json.dumps({"code": rolegate.__file__, "result": reports(sys.argv[1:])}))
