"""`rolegate gateway init`."""


def init() -> None:
    raise NotImplementedError
