"""A grant in a server's own spelling is stored in the canonical one, from a file or a request."""

import pytest

from rolegate.client import AdminRefused
from rolegate.v1.common_pb2 import ACCESS_READ
from tests.support import company, files
from tests.support.rpc import call, verdict

CATALOG = files.CATALOG.replace('"path"', r"{ type = 'windows-path', protected = ['d:\Work\Pay'] }")


def test_windows_grants_are_read_handed_on_and_revoked_in_any_spelling(services, transport):
    service = services(transport, "sqlite")
    files.write(service.policies, CATALOG, "p, rita, acme, file, d:\\Work\\**, write\n")
    client = company.publish(service).client()
    to_ben = {"workspace": "acme", "user": "ben", "kind": "file", "on_behalf_of": {"user": "rita"}}

    def reads(user):
        return verdict(client, user, "acme", "read_file", {"path": r"D:\Work\Notes\a"}) == "allowed"

    assert (reads("rita"), reads("ben")) == (True, False)
    call(client, "GrantObject", **to_ben, object=r"\\?\d:\Work\Notes\**", access=ACCESS_READ)
    assert reads("ben")
    with pytest.raises(AdminRefused, match="beyond_own_access"):
        call(client, "GrantObject", **to_ben, object=r"d:\Work\Pay\**", access=ACCESS_READ)
    call(client, "RevokeObject", **to_ben, object="D:/Work/Notes/**")
    assert not reads("ben")
