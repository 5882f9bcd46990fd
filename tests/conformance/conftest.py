"""What every door must do. Each test runs through gRPC, and in process."""

import pytest


@pytest.fixture(scope="module", params=["grpc", "embedded"])
def door(request):
    return request.param
