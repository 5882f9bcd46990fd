"""`rolegate gateway lock`."""


def lock() -> None:
    raise NotImplementedError
