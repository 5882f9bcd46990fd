"""An app's default workspace: where its calls run when they name none."""

from collections.abc import Collection, Sequence


def default_of(stored: str | None, held: Collection[str], approved: Sequence[str]) -> str:
    """The default of an approval, grant or token that reaches `held`. It may lie outside them.

    An older release stored none, and took the first that was both approved and held.
    """
    return stored or next((name for name in approved if name in held), approved[0])
