"""Names with commas, quotes and "#" in the console's forms, links and downloads."""

import csv
import io

import pytest

from tests.support.rpc import call

pytestmark = pytest.mark.anyio

USER = r"CN=Smith\, Jo,OU=Staff"
GROUP = '#sales, "EMEA" & 2)'


async def test_a_name_survives_links_forms_sentences_and_downloads(as_, rpc):
    call(rpc, "SetMember", workspace="acme", user=f"group:{GROUP}", roles=["Viewer"])
    call(rpc, "AddGroupMember", workspace="acme", user=USER, group=GROUP)
    olga = as_("olga")
    member = await (await (await olga.open("groups")).follow(GROUP)).follow(USER)
    await (await member.press("Review roles", role="Viewer")).press("Save")
    [listed] = call(rpc, "ListMembers", workspace="acme", user=USER).members
    assert "Viewer" in listed.roles

    assert f"{USER} is in the group {GROUP}" in (await olga.open("history")).text
    rows = csv.reader(io.StringIO((await olga.open("history.csv")).response.text))
    assert any(f"{USER} is in the group {GROUP}" in cell for row in rows for cell in row)
