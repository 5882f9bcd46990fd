"""What only the gRPC transport has."""

import grpc
import pytest

from tests.support.rpc import call, fails
from tests.support.services import health


def test_a_request_over_a_mebibyte_is_refused_with_the_limit(shipped):
    with fails("RESOURCE_EXHAUSTED", "1048576"):
        call(shipped.client(), "CheckInvoke", arguments={"body": "x" * 2**20})


def test_bytes_that_are_no_message_are_an_invalid_argument(shipped):
    with grpc.insecure_channel(shipped.address) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/rolegate.v1.PolicyService/CheckInvoke")(b"\xff\xff\xff", timeout=20)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_health_answers_for_the_server_and_for_each_service(shipped):
    assert health(shipped) == health(shipped, "rolegate.v1.PolicyService") == "SERVING"
