"""The requests that are timed, each with what its answer must be."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from itertools import cycle
from operator import attrgetter
from typing import Any, NamedTuple

from tests.bench.oracle import expect
from tests.bench.scaling.company import OWNER, WIDE, WORKSPACE
from tests.console.support import Page, path
from tests.support.authzen import user
from tests.support.oauth import CALLBACK, CHALLENGE

PAGE = 100  # of an RPC's list, by default
NOTHING = "no-such-thing"
HERE = {"workspace": WORKSPACE, "on_behalf_of": {"user": OWNER}}
WIDE_HAS = "someone with much access"


class Row(NamedTuple):
    title: str
    prepare: Callable[[], Callable[[], Any]]  # returns the function to time
    read: Callable[[Any], Any]  # takes from the answer what is compared
    expected: Any
    is_page: bool = False


def rows(deployment):
    # The past comes first, since measuring adds to the history.
    kinds = _questions, _previews, _policy_lists, _stored_lists, _scim, _authzen, _pages, _reviews
    return [row for kind in kinds for row in kind(deployment, deployment.company)]


def _each(field, name):
    return lambda answer: [*map(attrgetter(name), getattr(answer, field))]


def _count(field):
    return lambda answer: len(getattr(answer, field))


def _rpc(d, title, read, expected, **fields):
    """The title starts with the method's name."""
    send = partial(d.call, title.partition(",")[0], **fields)
    return Row(title, lambda: send, read, expected)


def _list(d, title, read, everything, find=None, **fields):
    """Yields the first page, a late one, and searches. `find` is a text with its matches."""
    method, size = title.partition(",")[0], min(PAGE, len(everything) // 2)
    yield _rpc(d, f"{title}, first page", read, everything[:size], page_size=size, **fields)

    @cache
    def late():
        token, left = "", len(everything) - size
        while left:
            page = d.call(method, **fields, page_size=min(left, 1000), page_token=token)
            token, left = page.next_page_token, left - len(read(page))
            expect(bool(token), True)
        return partial(d.call, method, **fields, page_size=size, page_token=token)

    yield Row(f"{title}, last page", late, read, everything[-size:])
    if find:
        yield _rpc(d, f"{title}, a search that finds one", read, find[1], search=find[0], **fields)
        yield _rpc(d, f"{title}, a search that finds none", read, [], search=NOTHING, **fields)


def _questions(d, c):
    def people(answer):
        return [one.user for one in answer.holders if one.user]

    def has(person):
        return lambda answer: person in people(answer)

    start, end = d.period
    check = {"tool": "pay", "probe": True, **_caller(OWNER)}
    yield _rpc(d, "CheckInvoke, for comparison", attrgetter("allowed"), True, **check)
    for when, times in (
        ("at a past instant", {"time": start}),
        ("in a period", {"time": start, "end_time": end}),
        ("now", {}),
    ):
        asked = HERE | times
        yield _rpc(d, f"WhoCan, {when}, most people", _count("holders"), PAGE, tool="open", **asked)
        yield _rpc(d, f"WhoCan, {when}, one person", people, [OWNER], tool="refund", **asked)
    address = {"tool": "send", "object": c.address_of(c.people[1])}
    yield _rpc(d, "WhoCan, now, with an address", has(c.people[1]), True, **address, **HERE)

    @cache
    def later():
        token = d.call("WhoCan", tool="open", page_size=c.size // 2, **HERE).next_page_token
        return partial(d.call, "WhoCan", tool="open", page_token=token, **HERE)

    yield Row("WhoCan, now, a later page", later, _count("holders"), PAGE)
    for who, person in (("one person", c.someone), (WIDE_HAS, WIDE)):
        asked = HERE | {"user": person}
        yield _rpc(
            d,
            f"Explain, {who}",
            attrgetter("refusal.code"),
            "missing_permission",
            tool="pay",
            **asked,
        )
        file = {"tool": "open", "arguments": {"path": "/elsewhere"}}
        code = attrgetter("refusal.code")
        yield _rpc(d, f"Explain, an object, {who}", code, "object_not_granted", **file, **asked)
        yield _rpc(d, f"GetReach, {who}", lambda a: bool(a.roles), True, **asked)
        tools = ["open", "send"] if person == WIDE else ["open"]
        names = _each("tools", "name")
        yield _rpc(d, f"WhoAmI, {who}", names, tools, **_caller(person))
        yield _rpc(d, f"ListAllowedTools, {who}", names, tools, **_caller(person))
        own = {"workspace": WORKSPACE, "on_behalf_of": {"user": OWNER if person != WIDE else WIDE}}
        title = f"GetAdminAccess, {who}"
        yield _rpc(d, title, lambda a: "members" in a.tasks, True, users=c.people[:25], **own)
    yield _rpc(d, "GetMatrix, first page", _count("roles"), 5, page_size=5, **HERE)
    yield _rpc(d, "GetMatrix, a search", _each("roles", "name"), ["Clerk"], search="clerk", **HERE)
    yield _rpc(d, "GetStatus", attrgetter("workspace_count"), len(c.customers) + 1)
    erased = {"user": c.someone, "dry_run": True}
    yield _rpc(d, "ErasePerson, a dry run", attrgetter("found.keys"), 1, **erased)


def _caller(person):
    return {"caller": {"user": person}, "workspace": WORKSPACE}


def _previews(d, c):
    file = {"kind": "file", "object": "/new/**", "access": "ACCESS_READ"}
    billing, one = {"roles": ["Billing"]}, {"user": c.someone}
    team, everyone, archive = ({"user": f"group:{g}"} for g in ("team-0001", "everyone", "archive"))
    several = [{"set_member": {"user": person, **billing}} for person in c.people[1:101]]
    granted, clerk = {"user": WIDE, "kind": "file", "object": c.files[0]}, {"name": "Clerk"}
    for title, field, change in (
        ("a person's role", "set_member", one | billing),
        ("a team's role", "set_member", team | billing),
        ("the role of everyone's group", "set_member", everyone | billing),
        ("the role of a group with many grants", "set_member", archive | billing),
        ("removing a person", "remove_member", one),
        (f"removing {WIDE_HAS}", "remove_member", {"user": WIDE}),
        ("removing everyone's group", "remove_member", everyone),
        ("joining a group with many grants", "add_group_member", one | {"group": "archive"}),
        ("leaving everyone's group", "remove_group_member", one | {"group": "everyone"}),
        ("a grant to a person", "grant_object", one | file),
        ("a grant to everyone's group", "grant_object", everyone | file),
        ("revoking one of many grants", "revoke_object", granted),
        ("100 people's roles", "change_members", {"changes": several}),
        ("a new role", "create_role", {"name": "New", "permissions": ["bill"]}),
        ("a quarter of the people's role", "update_role", clerk | {"permissions": ["bill"]}),
        ("deleting that role", "delete_role", clerk | {"move_members_to": "Member"}),
    ):
        asked = HERE | {field: change | {"workspace": WORKSPACE}}
        yield _rpc(d, f"PreviewChange, {title}", attrgetter("changed"), True, **asked)


def _policy_lists(d, c):
    one = c.someone, [c.someone]
    detailed = HERE | {"include_objects": True}
    yield from _list(d, "ListMembers", _each("members", "user"), c.members, one, **detailed)
    by_name = {"search": c.name_of(c.someone), **HERE}
    yield _rpc(d, "ListMembers, a search by name", _each("members", "user"), one[1], **by_name)
    yield _rpc(
        d, f"ListMembers, {WIDE_HAS}", _each("members", "user"), [WIDE], user=WIDE, **detailed
    )
    yield from _list(d, "ListPeople", _each("people", "user"), c.members, one, **detailed)
    team, names = (c.teams[-1], c.teams[-1:]), _each("groups", "name")
    yield from _list(d, "ListGroups", names, c.groups, team, omit_members=True, **detailed)

    def in_groups(answer):
        return [member.user for group in answer.groups for member in group.members]

    yield from _list(
        d, "ListGroups, everyone's", in_groups, c.people, one, group="everyone", **HERE
    )
    roles = sorted([*c.custom_roles, "Admin", "Billing", "Member", "Owner", "Viewer"])
    yield _rpc(d, "ListRoles, first page", _each("roles", "name"), roles[:5], page_size=5, **HERE)
    addresses = ["*@acme.example", *map(c.address_of, c.people)]
    yield from _list(d, "ListAddresses", _each("addresses", "address"), addresses, **HERE)
    teams = [f"/{team}/**" for team in c.teams]
    objects = [*c.archives, *teams, addresses[0], "*", *addresses[1:], *c.files]
    patterns, file = _each("objects", "object"), (c.files[-1], c.files[-1:])
    yield from _list(d, "ListObjects", patterns, objects, file, **HERE)
    yield from _list(d, "ListObjects, one person's", patterns, c.files, file, user=WIDE, **HERE)
    workspaces, last = [WORKSPACE, *c.customers], (c.customers[-1], c.customers[-1:])
    yield from _list(d, "ListWorkspaces", _each("workspaces", "name"), workspaces, last)


def _stored_lists(d, c):
    def any_of(field):
        """Reads a list whose order is not known here."""
        return lambda answer: [True] * len(getattr(answer, field))

    owners = c.with_keys + [WIDE] * len(c.wide_keys) + c.with_apps + [WIDE] * len(c.wide_apps)
    users, one = _each("credentials", "user"), (c.someone, [c.someone])
    yield from _list(d, "ListCredentials", users, owners, one, **HERE)
    yield _rpc(d, "ListCredentials, one person's", users, one[1], user=c.someone, **HERE)
    yield _rpc(d, "ListCredentials, the unused", users, [], unused=True, **HERE)
    yield _rpc(d, "ListApiKeys", _count("keys"), 2, user=WIDE, page_size=2)
    yield _rpc(
        d, "ListConnectedApps", _each("apps", "app"), c.wide_apps[:1], user=WIDE, page_size=1
    )
    found = c.suspended[-1], c.suspended[-1:]
    yield from _list(d, "ListSuspensions", _each("suspensions", "user"), c.suspended, found, **HERE)
    invited, found = [True] * len(c.invited), (c.invited[-1], [True])
    yield from _list(d, "ListInvitations", any_of("invitations"), invited, found, **HERE)
    yield from _list(d, "ListHistory", any_of("entries"), [True] * c.size, **HERE)
    yield _rpc(
        d, "ListHistory, one person's", lambda a: bool(a.entries), True, user=c.someone, **HERE
    )
    yield _rpc(d, "ListHistory, a stranger's", _count("entries"), 0, user=NOTHING, **HERE)
    users = _each("decisions", "user")
    yield from _list(d, "ListDecisions", any_of("decisions"), [True] * c.size, **HERE)
    yield _rpc(d, "ListDecisions, one person's", users, c.people[:1], user=c.people[0], **HERE)
    yield _rpc(d, "ListDecisions, an unused tool's", users, [], tool="open", **HERE)
    day = {"since": datetime.now(UTC) - timedelta(hours=12), "interval_seconds": 3600}

    def refused(answer):
        return sum(interval.refused for interval in answer.intervals)

    yield _rpc(d, "SummarizeDecisions", refused, c.size, interval_count=24, **day, **HERE)
    yield _rpc(d, "GetScimStatus", attrgetter("user_count"), len(c.synced), **HERE)
    dry_run = {"workspace": WORKSPACE, "dry_run": True}
    yield _rpc(d, "DisconnectScim, a dry run", attrgetter("user_count"), len(c.synced), **dry_run)
    asked = {"workspace": WORKSPACE, "user": c.people[0]}
    yield _rpc(d, "GetProvisioning", attrgetter("user_provisioned"), True, **asked)
    vault = {"vault": "gateway", "key_id": "first", "limit": 10}
    yield _rpc(d, "ListVaultItems, one person's", _count("items"), 1, user=c.someone, **vault)
    yield _rpc(d, "ListVaultItems, those due", _count("items"), 10, due_name="mail", **vault)


def _scim(d, c):
    def counts(answer):
        return answer["totalResults"], len(answer["Resources"])

    people, groups, last = len(c.synced), len(c.synced_groups) + 1, c.synced[-1]
    bare, largest = {"excludedAttributes": "members"}, {"filter": 'displayName eq "synced"'}
    for title, expected, query in (
        ("Users, first page", (people, 25), {"count": 25}),
        ("Users, last page", (people, 25), {"count": 25, "startIndex": people - 24}),
        ("Users, by userName", (1, 1), {"filter": f'userName eq "{last}"'}),
        ("Users, by externalId", (1, 1), {"filter": f'externalId eq "{last[:10]}"'}),
        ("Users, by email", (1, 1), {"filter": f'emails.value eq "{last}"'}),
        ("Users, a filter that finds none", (0, 0), {"filter": f'userName eq "{NOTHING}"'}),
        ("Groups, first page", (groups, 2), {"count": 2, **bare}),
        ("Groups, by name", (1, 1), {"filter": 'displayName eq "synced-0001"'}),
        ("Groups, the largest, without members", (1, 1), largest | bare),
        ("Groups, the largest, with all members", (1, 1), largest),
    ):
        send = partial(d.scim.http.get, "/" + title.partition(",")[0], params=query)
        yield Row(f"SCIM {title}", lambda send=send: send, lambda r: counts(r.json()), expected)


def _authzen(d, c):
    def search(title, expected, subject, action, resource):
        body = {"subject": subject, "action": {"name": action}, "resource": resource}
        send = partial(
            d.pdp.post, f"search/{title.split()[0]}", json=body | {"page": {"limit": 10}}
        )

        def found(response):
            return [one.get("id") or one["name"] for one in response.json()["results"]]

        return Row(f"AuthZEN {title}", lambda: send, found, expected)

    anyone, call = {"type": "user"}, "tools/call"
    opening, paying = ({"type": "tool", "id": name} for name in ("open", "pay"))
    yield search("subject search, most people", c.members[:10], anyone, call, opening)
    yield search("subject search, one person", [OWNER], anyone, call, paying)
    yield search("resource search, tools", ["open"], user(c.someone), call, {"type": "tool"})
    yield search("resource search, many grants", c.files[:10], user(WIDE), "open", {"type": "file"})
    yield search("action search", ["open"], user(WIDE), "", {"type": "file", "id": c.files[0]})


def _says(words):
    return lambda response: (response.status_code, words in response.text or response.text[-2000:])


def _pages(d, c):
    def page(title, words, url, viewer=OWNER):
        send = partial(d.browsers[viewer].get, url)
        return Row(f"Page: {title}", lambda: send, _says(words), (200, True), is_page=True)

    def member(subject, **query):
        return path("member", user=subject, **query)

    yield page("Start", WORKSPACE, "/admin")
    yield page(f"Start, for {WIDE_HAS}", c.wide_customers[0], "/admin", WIDE)
    yield page("Members", c.people[20], path("members"))
    yield page(f"Members, seen by {WIDE_HAS}", c.people[20], path("members"), WIDE)
    yield page(
        "Members, a search that finds one", c.name_of(c.someone), path("members", search=c.someone)
    )
    yield page(
        "Members, a search that finds none", "Nothing matches", path("members", search=NOTHING)
    )
    yield page(f"Members, a search that finds {WIDE_HAS}", c.teams[0], path("members", search=WIDE))
    yield page(
        "Members, with people who have no role", c.people[20], path("members", everyone="yes")
    )
    yield page("Groups", "archive", path("groups"))
    yield page("Groups, a search", c.teams[-1], path("groups", search=c.teams[-1]))
    yield page("A person", c.address_of(c.someone), member(c.someone))
    yield page(f"A person, seen by {WIDE_HAS}", c.address_of(c.someone), member(c.someone), WIDE)
    yield page(WIDE_HAS.capitalize(), c.files[0], member(WIDE))
    yield page("A team", c.people[1], member("group:team-0001"))
    yield page("Everyone's group", c.people[20], member("group:everyone"))
    yield page("A group with many grants", c.archives[0], member("group:archive"))
    yield page("What a person can reach", c.address_of(c.someone), path("reach", user=c.someone))
    yield page(f"What {WIDE_HAS} can reach", "Admin", path("reach", user=WIDE))
    yield page("Roles", "Clerk", path("roles"))
    yield page("A role", "Delete this role", path("role", name="Clerk"))
    yield page("25 ticked people", c.people[30], _ticked(c))
    yield page("A new role", "Clerk", path("new-role"))
    yield page("Adding people", "Clerk", path("new-member"))
    yield page("Inviting people", "Clerk", path("invite"))
    yield page("Invitations", "new-0", path("invitations"))
    yield page("Suspensions", c.suspended[0], path("suspensions"))
    yield page("Suspending a person", c.someone, path("suspend", user=c.someone))
    yield page("Identity provider", f"{len(c.synced):,}", path("scim"))
    yield page("Keys and apps", "Nightly", path("keys"))
    yield page("Keys and apps, a search", "Nightly", path("keys", search=c.someone))
    yield page("Activity", "user-", path("activity"))
    yield page("Activity, one person's", "pay", path("activity", user=c.someone))
    yield page("Activity, as a file of all rows", c.people[0], path("activity.csv"))
    yield page("Activity, a search", "pay", path("activity", search=c.someone))
    yield page("Changes, a search", "Nightly", path("history", search=c.someone))
    yield page("Changes", "Changes", path("history"))
    yield page("Changes, one person's", "Nightly", path("history", user=c.someone))
    yield page("Why?", "Nightly", path("why", user=c.someone, tool="pay"))
    yield page(f"Why?, about {WIDE_HAS}", "Script", path("why", user=WIDE, tool="pay"))
    yield page(f"API keys, for {WIDE_HAS}", c.wide_keys[0], "/admin/account/keys", WIDE)
    yield page(f"A new key, for {WIDE_HAS}", "Read", path("account/keys"), WIDE)
    yield page(f"Connected apps, for {WIDE_HAS}", "app-0", "/account/apps", WIDE)

    app = d.call("RegisterClient", name="Assistant", redirect_uris=[CALLBACK], auth_method=1)
    asked = {"redirect_uri": CALLBACK, "code_challenge": CHALLENGE, "resource": f"{d.origin}/mcp"}
    url = f"/consent?request={d.call('StartAuthorization', client_id=app.client.id, **asked).id}"
    yield page("Consent", WORKSPACE, url)
    yield page(f"Consent, for {WIDE_HAS}", c.wide_customers[0], url, WIDE)


def _ticked(c):
    return path("selected") + "".join(f"&user={user}" for user in c.people[20:45])


def _reviews(d, c):
    browser = d.browsers[OWNER]

    def pressing(url, label, response=None, **fields):
        typed = Page(None, response or browser.get(url)).typed(label)
        return partial(browser.post, url, data=typed | fields, follow_redirects=True)

    def review(title, url, label, **fields):
        prepare = cache(partial(pressing, url, label, **fields))
        return Row(f"Review: {title}", prepare, _says("Nothing is saved yet"), (200, True), True)

    for whose, subject in (
        ("a person's roles", c.someone),
        ("a team's roles", "group:team-0001"),
        ("the roles of everyone's group", "group:everyone"),
    ):
        yield review(whose, path("member", user=subject), "Review roles", role="Billing")
    for whom, subject in (("a person", c.someone), (WIDE_HAS, WIDE)):
        yield review(f"removing {whom}", path("member", user=subject), "Remove from this team")
    yield review("25 people's roles", _ticked(c), "Review roles", role="Billing")
    yield review("removing 25 people", _ticked(c), "Remove from this team")
    pasted = "\n".join(c.people[100:200])
    yield review(
        "100 pasted people", path("member", user="group:archive"), "Review addition", other=pasted
    )
    person, role = path("member", user=c.someone), path("role", name="Clerk")
    yield review("joining a group with many grants", person, "Review group", other="archive")
    yield review("a quarter of the people's role", role, "Review", permission="bill")
    yield review("deleting that role", role, "Delete this role", heir="Member")

    url, roles = path("member", user=c.people[-1]), cycle(["Member", "Admin"])

    def saving():
        return pressing(url, "Save", pressing(url, "Review roles", role=next(roles))())

    yield Row("Saving a person's roles", saving, _says("Saved."), (200, True), is_page=True)
