"""The released commits, oldest first."""

import pytest

from tests.support.processes import ROOT

RELEASES = (ROOT / ".ci/released").read_text().split()
FIRST = RELEASES[0]


def short(commit):
    return commit[:7]


# The first has no groups, objects, expiry, confirmation or decisions in the database.
first_release = pytest.mark.parametrize("commit", [FIRST], ids=short)
latest_release = pytest.mark.parametrize("commit", RELEASES[-1:], ids=short)
