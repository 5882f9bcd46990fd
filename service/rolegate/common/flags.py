"""A Typer command that refuses a repeated flag. Typer itself would let the last one win."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand


class OnceOnlyCommand(TyperCommand):
    """Refuses a repeated flag, unless the flag's type is a list."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, times in Counter(given).items():
            if times > 1 and not flag.multiple:
                ctx.fail(f"{flag.opts[0]} is given {times} times; give it once")
        return super().parse_args(ctx, args)
