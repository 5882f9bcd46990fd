"""Prints results: in colour on a terminal, plain in a pipe. No text is ever read as Rich markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from rolegate.common.text import Cell, csv_text, printable
from rolegate.model.problems import Problem
from rolegate.v1 import common_pb2

out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def say(line: str) -> None:
    """Prints a line that may hold untrusted text."""
    out.print(printable(line, 2000))


def warn(line: str, style: str = "yellow") -> None:
    """Prints a line that may hold untrusted text, on standard error."""
    errors.print(printable(line, 2000), style=style)


def complain(message: str) -> None:
    errors.print(Text.assemble(("rolegate: ", "bold red"), printable(message, 2000)))


def print_json(report: object, *, ascii_only: bool = False) -> None:
    """Prints JSON. Problems and protobuf messages in `report` keep their field names.

    Use `ascii_only` for a model's text, which may hold characters that steer a terminal.
    """
    print(json.dumps(report, indent=2, ensure_ascii=ascii_only, default=_fields))


def _fields(value: Message | Problem) -> object:
    if isinstance(value, Problem):
        return asdict(value)
    return MessageToDict(
        value, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints aligned columns without wrapping them, so that grep finds whole names."""
    table = [header, *([printable(cell, 2000) for cell in row] for row in rows)]
    widths = [max(cell_len(row[i]) for row in table) for i in range(len(header))]
    lines = [
        "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in table
    ]
    out.print(lines[0], style="bold")
    print(*lines[1:], sep="\n", end="\n" if len(lines) > 1 else "")


def print_csv(rows: Iterable[Sequence[Cell]]) -> None:
    text = csv_text(rows)
    # Without a BOM, Excel reads anything beyond ASCII in a legacy code page.
    sys.stdout.buffer.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))
    sys.stdout.flush()


def print_problems(problems: Iterable[Problem], *, err: bool = False) -> None:
    report = Text()
    for problem in problems:
        report.append(f"{problem}\n", "yellow" if problem.warning else "red")
        if problem.text:
            report.append(f"    {problem.text}\n", "dim")
    (errors if err else out).print(report, end="")


@contextmanager
def working(words: str) -> Iterator[Callable[[str], None]]:
    """Shows a spinner if standard error is a terminal. It yields a way to change the words."""
    if not errors.is_terminal:
        yield lambda words: None
        return
    with errors.status(Text(words)) as status:
        yield lambda words: status.update(Text(words))


def agreed(question: str) -> bool:
    """Asks a yes-or-no question. Anything but yes, such as a closed input, counts as no."""
    errors.print(f"{question} [y/N] ", end="")
    answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
    if not (answer.endswith(b"\n") and sys.stdin.isatty()):
        errors.print()  # end the line, since no terminal has echoed an Enter
    if answer.strip().lower() in (b"y", b"yes"):
        return True
    reason = "Nothing was changed." if answer else "No answer, so nothing was changed."
    errors.print(f"{reason} --yes applies without asking.")
    return False


def print_fields(**fields: str) -> None:
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        out.print(Text.assemble((name.ljust(width), "bold"), value or "none"))


def moment(time: Timestamp) -> str:
    return f"{time.ToDatetime():%Y-%m-%d %H:%M:%S}Z"


def access_word(access: common_pb2.Access.ValueType) -> str:
    return common_pb2.Access.Name(access).removeprefix("ACCESS_").lower()
