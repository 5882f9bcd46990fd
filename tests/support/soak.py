"""Lets a Hypothesis test run a slice of its examples in `make test`, and all in `make soak`."""

import os

from hypothesis import settings


def sliced_examples(count):
    """Returns settings for `count` examples in the soak, and for a quarter of them elsewhere."""
    return settings(max_examples=count if os.environ.get("SOAK") else count // 4)
