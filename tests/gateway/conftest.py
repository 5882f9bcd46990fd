import pytest

from tests.gateway.provider import IdentityProvider


@pytest.fixture(scope="session")
def running_provider():
    with IdentityProvider() as provider:
        yield provider


@pytest.fixture
def provider(running_provider):
    running_provider.reset()
    running_provider.account("zoe", groups=["admins"])  # her only role comes from this group
    for user in ("mina", "vera"):  # their roles are stored
        running_provider.account(user)
    return running_provider
