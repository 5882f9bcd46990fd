"""What the history needs to be complete."""

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    pass
