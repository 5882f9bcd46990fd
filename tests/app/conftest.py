"""What every transport must do. Each test runs through gRPC, and in process."""

import pytest


@pytest.fixture(scope="module", params=["grpc", "embedded"])
def transport(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each store and each transport is tested without this pair, so it is left to `make soak`."""
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        store = given.get("on_sql") or given.get("on_any")
        if (given.get("transport"), store) == ("grpc", "postgresql"):
            item.add_marker(pytest.mark.soak)
