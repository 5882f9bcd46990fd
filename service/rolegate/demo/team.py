"""The team that `rolegate demo` adds to the sample policy, so that every page has something on it.

Its lasting rules are in the folder `additions`. The rest is made here, by a host's usual calls.
"""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path

import tomlkit

from rolegate.client import AsyncClient, Caller
from rolegate.v1.account_pb2 import CreateApiKeyRequest
from rolegate.v1.policy_pb2 import ListPermissionsRequest

WORKSPACE = "acme"
USERS = ("farah", "jon", "lena", "marc", "nora", "priya", "sam")  # the members that it adds

_ADDITIONS = Path(__file__).with_name("additions")
_NAMES = (  # each person's id is their first name
    *("Olga Novak", "Mina Park", "Vera Lind", "Bill Okafor", "Devi Rao", "Theo Brandt"),
    *("Farah Aziz", "Jon Weber", "Lena Fischer", "Marc Dubois", "Nora Quinn", "Priya Nair"),
    "Sam Ortiz",
    *("Ines Costa", "Kofi Mensah", "Ravi Shah", "Tess Morgan", "Yuki Sato"),  # with no role yet
)
_SUPPORT, _SALES, _NEWS = "support@acme.example", "sales@acme.example", "news@acme.example"


def added_to(sample: Mapping[str, str]) -> dict[str, str]:
    """Returns the text of each of the sample policy's files, with the team's additions."""
    texts = dict(sample)
    for file in _ADDITIONS.glob("*.csv"):
        texts[file.name] = f"{sample.get(file.name, '')}\n{file.read_text('utf-8')}"
    catalog = tomlkit.parse(sample["catalog.toml"])
    for key, value in tomlkit.parse((_ADDITIONS / "catalog.toml").read_text("utf-8")).items():
        if key in catalog:
            catalog[key].update(value)
        else:
            catalog[key] = value
    return texts | {"catalog.toml": catalog.as_string()}


async def exists(client: AsyncClient) -> bool:
    """False for a demo whose folder was made with the sample policy alone."""
    listed = await client.call(client.policy.ListPermissions, ListPermissionsRequest())
    return any(permission.name == "vouchers:send" for permission in listed.permissions)


async def create(client: AsyncClient) -> None:
    """Makes what a policy file cannot hold. No secret is kept, of a key or of the invitation."""

    def in_days(days: int) -> datetime:
        return datetime.now(UTC) + timedelta(days)

    async def add_profile(name: str) -> None:
        user = name.split()[0].lower()
        await client.set_profile(user, WORKSPACE, display_name=name, email=f"{user}@acme.example")

    async def new_key(user: str, name: str, *permissions: str) -> Caller:
        request = CreateApiKeyRequest(user=user, workspace=WORKSPACE, name=name, actor=user)
        request.scopes.permissions.extend(permissions)
        request.expire_time.FromDatetime(in_days(90))
        return Caller(token=(await client.call(client.accounts.CreateApiKey, request)).token)

    await asyncio.gather(*map(add_profile, _NAMES))
    olga = client.on_behalf_of(Caller("olga"), WORKSPACE)
    await olga.set_member("nora", {"Admin": in_days(90)})
    await olga.grant("nora", _SUPPORT, "write")
    await olga.grant("nora", _SALES, "read")
    await olga.add_to_group("jon", "support", until=in_days(14))
    await olga.invite(["Viewer"], user="zoe", addresses={_SALES: "read"}, expires=in_days(28))
    await olga.suspend("marc", reason="His laptop was stolen.")

    helpdesk = await new_key("sam", "Helpdesk bot", "emails:read", "emails:send")
    digest = await new_key("farah", "Invoice digest", "emails:read")
    for caller, tool, arguments in (
        (helpdesk, "listThreads", {"mailbox": _SUPPORT}),
        (helpdesk, "sendEmail", {"from": _SUPPORT}),
        (helpdesk, "sendEmail", {"from": _SALES}),
        (digest, "searchEmails", {"mailbox": "invoices@acme.example"}),
        (digest, "searchEmails", {"mailbox": _SALES}),
        (Caller("priya"), "sendVoucher", {"from": _SUPPORT, "amount": 20}),
        (Caller("jon"), "sendVoucher", {"from": _SUPPORT, "amount": 400}),
        (Caller("lena"), "sendCampaign", {"from": _NEWS, "audience": "investors"}),
        (Caller("marc"), "listThreads", {"mailbox": _NEWS}),
    ):
        await client.check(caller, WORKSPACE, tool, arguments)
