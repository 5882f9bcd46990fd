"""The conformance checks of scim2-tester."""

import pytest
from scim2_client.engines.httpx2 import SyncSCIMClient
from scim2_tester import Status, check_server


@pytest.mark.parametrize("server", ["sqlite", "postgresql"], indirect=True)
def test_scim2_tester_reports_no_error(idp):
    results = check_server(SyncSCIMClient(idp.http))
    assert [(r.title, r.status, r.reason) for r in results if r.status != Status.SUCCESS] == []
    assert {result.resource_type for result in results} >= {"User", "Group"}
    assert len(results) > 100
