"""What an operator does, with nothing but reflection."""

import json
import shlex
import subprocess

import pytest

from rolegate.common.api_version import API_VERSION
from tests.support.needs import program
from tests.support.policies import VIEWER_REFUSAL
from tests.support.processes import eventually


def grpcurl(*arguments):
    return subprocess.check_output([program("grpcurl"), *arguments], text=True, timeout=60)


def test_grpcurl_lists_and_describes_the_services(shipped):
    services = grpcurl("-plaintext", shipped.address, "list").split()
    assert {"grpc.health.v1.Health", "rolegate.v1.PolicyService"} <= set(services)
    described = grpcurl("-plaintext", shipped.address, "describe")
    for method in ("CheckInvoke", "ListAllowedTools", "SetMember", "CreateApiKey"):
        assert f"rpc {method} " in described


def test_grpcurl_shows_the_api_version(shipped):
    described = grpcurl("-plaintext", shipped.address, "describe", "rolegate.v1.ApiVersion")
    assert f"API_VERSION_{API_VERSION} = {API_VERSION};" in described


def test_grpcurl_prints_a_refusal_with_allowed_false(shipped):
    request = {"caller": {"user": "vera"}, "workspace": "acme", "tool": "sendEmail"}
    method = "rolegate.v1.PolicyService/CheckInvoke"
    answer = json.loads(grpcurl("-plaintext", "-d", json.dumps(request), shipped.address, method))
    assert (answer["allowed"], answer["refusal"]["message"]) == (False, VIEWER_REFUSAL)


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix"])
def test_the_grpcurl_line_that_serve_prints_works(shipped, serve, socket_path, unix):
    server = serve(listen=f"unix:{socket_path}") if unix else shipped
    (line,) = eventually(lambda: [x for x in server.log().splitlines() if "grpcurl" in x])
    assert {"name": "whoAmI"} in json.loads(grpcurl(*shlex.split(line)[1:]))["tools"]
