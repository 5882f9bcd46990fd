"""Programs that some tests need, beyond Python."""

import os
import shutil

import pytest


def need(found, reason):
    """`found`, if it is there. Otherwise the test is skipped, which in CI is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return found


def program(name):
    return need(shutil.which(name), f"{name} is not installed")
