"""Numbers, {user}, grants to roles, protections, limits and approvals, in an admin's words."""

from functools import partial

import pytest

from rolegate.client import Caller
from rolegate.console._words import HOW_TO_WRITE
from rolegate.embedded import AsyncEngine
from rolegate.model.objects import TYPES
from tests.console import shop
from tests.console.support import Person, host

pytestmark = pytest.mark.anyio

APPROVAL = (
    "A call with amount over 100 needs approval from another person who has “Approve refunds”"
)
LIMIT = "limited to 2 per hour and 1,000 per day"


@pytest.fixture
async def engine(tmp_path):
    async with AsyncEngine(**shop.settings(tmp_path), decision_log="database") as engine:
        yield engine


@pytest.fixture
def olga(engine):
    return Person(host(engine), "olga")


def says(page, *phrases):
    assert [phrase for phrase in phrases if phrase not in page.text] == [], page.text


async def grant(page, kind, pattern):
    [form] = [
        f for f in page.forms if f["fields"].get("kind") == [kind] and "access" in f["fields"]
    ]
    page.forms = [form]
    return await page.press("Review grant", object=pattern, access="write")


async def test_a_roles_objects_are_listed_added_and_removed_on_its_page(engine, olga):
    may_refund = partial(engine.can, Caller("kim"), "acme", "refund", [("amount", "800", "write")])
    clerk = partial(olga.open, "role", name="Clerk")
    page = await clerk()
    says(page, "any amount from 0 to 500", "their own id as the owner", APPROVAL, LIMIT)
    says(page, "/home/{user}/** (with their own id for {user})", "Protected: file /srv/payroll/**")
    assert "Built in" in page.text and not [b for b in page.buttons if b.startswith("Remove ")]
    says(await olga.open("role", name="Senior"), "0 to 500 read and write from Clerk")

    for kind, pattern, status in [("amount", "<=5001", 403), ("file", "/srv/payroll/**", 403)]:
        assert (await grant(await clerk(), kind, pattern)).status == status
    says(await grant(await clerk(), "amount", "lots"), "is not a number")
    review = await grant(await clerk(), "amount", "<=900")
    says(review, "Grant this to the role Clerk?", "kim", "any amount from 500 to 900")
    says(review, "the role Clerk may read and write any amount from 0 to 900")
    assert not (await may_refund()).allowed
    page = await review.press("Save")
    assert (await may_refund()).allowed
    await (await page.press("Remove any amount from 0 to 900")).press("Yes, remove")
    assert not (await may_refund()).allowed


async def test_a_persons_pages_say_what_roles_give_and_what_is_left_out(olga):
    says(
        await olga.open("member", user="sam"),
        "From their roles",
        "0 to 500",
        "from Clerk",
    )
    reach = await olga.open("reach", user="kim")
    says(reach, "file /home/kim/** read and write the role Clerk", APPROVAL, LIMIT)
    says(reach, "file /srv/** apart from /srv/payroll/**, which is protected")
    says(await olga.open("roles"), "It lets them approve other people's calls of refund", LIMIT)


async def test_activity_and_why_explain_limits_approvals_and_permissions(engine, olga):
    for _ in range(3):
        await engine.check(Caller("kim"), "acme", "open", {"path": "/srv/a"})
    denied = (await shop.refund(engine)).refusal.approval_id
    await engine.on_behalf_of(Caller("sam"), "acme").deny(denied)
    await shop.refund(engine)
    await engine.can(Caller("kim"), "acme", "approve")

    page = await olga.open("activity")
    says(
        page, "used up the tool's limit", "had to approve", "denied the call", "permission approve"
    )
    says(await page.follow("Why was open"), "knows nothing of earlier calls")
    says(
        await page.follow("Why was approve"), "may not use “Approve refunds”", "has the role Senior"
    )

    payroll = await olga.open("why", user="kim", tool="open", **{"arg.path": "/srv/payroll/a"})
    says(payroll, "is protected, and no grant inside")
    why = await olga.open("why", user="kim", tool="tool:tip")
    says(why, "Needs approval", "another person who has “Approve refunds”")
    says(await why.press("Explain", {"arg.cents": "500"}), "Allowed kim may use tip")
    says(await why.press("Explain", {"arg.cents": "501"}), "Needs approval")
    says(await why.press("Explain", {"arg.cents": "501"}, approved="yes"), "Allowed kim may use")


def test_each_type_of_object_has_a_hint():
    assert HOW_TO_WRITE.keys() == TYPES.keys()


async def test_a_name_with_a_comma_stays_one_name(engine, olga):
    group = "CN=Clerks, OU=Shop"
    await engine.on_behalf_of(Caller("olga"), "acme").set_member(f"group:{group}", ["Senior"])
    says(await olga.open("history"), f"the group {group} has the role Senior")
    says(await olga.open("why", user="ida", tool="permission:approve", groups=group), "Allowed ida")
