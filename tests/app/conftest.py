"""What every transport must do. Each test runs through gRPC, and in process."""

import pytest


@pytest.fixture(scope="module", params=["grpc", "embedded"])
def transport(request):
    return request.param
