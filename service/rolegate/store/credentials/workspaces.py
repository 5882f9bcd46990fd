"""An app's default workspace: where its calls run when they name none."""

from collections.abc import Collection, Sequence


def default_of(
    own: str | None, held: Collection[str], inherited: str | None, approved: Sequence[str]
) -> str:
    """The default of a grant or token that reaches `held`. It may lie outside them.

    An older release stores none, so the approval's is `inherited`, or else the first that is both
    approved and held counts. An approval lists its default first: one that stands further down
    is outdated, since an older release has approved the app again.
    """
    stored = own or (None if inherited in approved[1:] else inherited)
    return stored or next((name for name in approved if name in held), approved[0])


def default_of_approval(stored: str | None, approved: Sequence[str]) -> str:
    return default_of(None, approved, stored, approved)
