"""`rolegate gateway run`."""


def run() -> None:
    raise NotImplementedError
