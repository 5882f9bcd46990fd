"""The bindings that scan drafts from schemas, and the drift that it finds in them."""

import json
import re

import pytest

from rolegate.decision.decide import decide
from rolegate.formats.catalog_file import read_catalog
from rolegate.model.callers import Caller
from rolegate.model.objects import TYPES
from rolegate.model.request import Request
from rolegate.store.files.folder import read_folder
from tests.cli.in_process import run
from tests.mcp.proxies import Backend
from tests.mcp.support import node_module
from tests.support.needs import program

TEXT, NULL = {"type": "string"}, {"type": "null"}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def whole(**properties):
    return record(*properties, **properties)


def many(item=TEXT, **more):
    return {"type": "array", "items": item, **more}


def maybe(schema, **more):
    return {"anyOf": [schema, NULL], "default": None, **more}


def text(**more):
    return TEXT | more


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


SEND = record(
    "account_name",
    "recipients",
    account_name=TEXT,
    recipients=many(),
    subject=TEXT,
    cc=maybe(many()),
    bcc=maybe(many()),
    attachments=maybe(many(), description="Paths of the files to attach."),
    in_reply_to=maybe(TEXT),
    mailbox=text(default="Drafts", description="The IMAP folder."),
    email_ids=many(),
)
PERSON = {"$defs": {"Person": record("email", email=TEXT, name=TEXT)}}
NODE = {"$defs": {"Node": record("path", path=TEXT, children=many(ref("Node")))}}
# Each level names the next four times, so there are 4**30 places.
HUGE = {"$defs": {f"n{n}": whole(**dict.fromkeys("abcd", ref(f"n{n + 1}"))) for n in range(30)}}
W, R = "file:write", "file:read"

# Each tool's schema, what it must bind, and the words of its other comments.
TOOLS = {
    "send_email": (
        SEND,
        dict.fromkeys(["recipients", "cc?", "bcc?"], "recipient:write")
        | {"account_name": "account:write", "attachments?": R},
    ),
    "send_plain": (whole(**{"from": TEXT, "to": TEXT}), {"from": "write", "to": "recipient:write"}),
    "send_as_me": (record(sender=TEXT), {"sender?": "address:write"}, "may use a default"),
    "send_nested": (
        whole(message=whole(**{"from": ref("Person"), "toRecipients": many(ref("Person"))}))
        | PERSON,
        {"message.from.email": "address:write", "message.toRecipients[].email": "recipient:write"},
    ),
    "send_either": (
        whole(to={"oneOf": [TEXT, many(), ref("Person")]}) | PERSON,
        {"to": "recipient:write"},
        'Not bound: "to.email?", since "to" refuses',
    ),
    "read_search": (
        record(from_address=maybe(TEXT), mailbox=text(default="INBOX")),
        {},
        'Not bound: "from_address?", since it seems only to filter',
    ),
    "read_shared": (whole(mailbox=text(description="Its address.")), {"mailbox": "read"}),
    "move_file": (whole(source=TEXT, destination=TEXT), {"source": W, "destination": W}),
    "read_many": (
        whole(paths=many(), grid=many(many(text(format="path")))),
        {"paths": R, "grid[][]": R},
    ),
    "read_diff": (whole(repo_path=TEXT, target=TEXT), {"repo_path": R}),
    "stage": (whole(repo_path=TEXT, files=many()), {"repo_path": W, "files": W}, "relative"),
    "issue": (whole(owner=TEXT, repo=TEXT), {"owner": "owner:write", "repo": "repo:write"}),
    "formats": (
        whole(a=text(format="email"), b=text(format="uri"), c=text(format="file-path")),
        {"a": "recipient:write", "b": "site:write", "c": W},
    ),
    "convert": (
        whole(**{"from": TEXT, "to": TEXT, "jsonPath": TEXT, "file": {"type": "boolean"}}),
        {},
    ),
    "mail_between": (whole(**{"from": text(format="date"), "to": {"type": "integer"}}), {}),
    "nullable": (
        whole(urls=many(type=["array", "null"]), more={"allOf": [whole(path=TEXT)]}),
        {"urls?": "site:write", "more.path": W},
    ),
    "read_here": (record(dir=text(default="/srv")), {"dir?": R}, 'server uses "/srv", unchecked'),
    "preset": (
        record(options=whole(path=TEXT) | {"default": {"path": "/x"}}),
        {"options?.path": W},
        'server uses {"path": "/x"}',
    ),
    "tree": (whole(root=ref("Node")) | NODE, {"root.path": W}, '"root.children?[]" nests without'),
    "odd_names": (
        whole(
            **{"a.path": TEXT, "b,\npath": TEXT, "map": {"additionalProperties": whole(url=TEXT)}}
        ),
        {},
        *(f"Not bound: {json.dumps(n)}, since no" for n in ("a.path", "b,\npath", "map.*?.url")),
    ),
    "malformed": (
        whole(
            a={"$ref": "#/properties/a"}, b={"items": 1, "type": 2, "anyOf": 3}, path=ref("gone")
        ),
        {"path": W},
    ),
    "refund": (
        record("amount_in_cents", amount_in_cents={"type": "integer"}, count={"type": "integer"}),
        {"amount_in_cents": "amount:write"},
    ),
    "read_offers": (record(max_price={"type": "number"}, force={"type": "boolean"}), {}),
    "push": (
        record(force={"type": "boolean", "default": False}, quiet={"type": "boolean"}),
        {"force?": "force:write"},
        "Grant force as false",
    ),
    "send_to_many": (
        record("to", to=text(description="Addresses, separated by commas."), cc=TEXT),
        {"to": "recipients:write", "cc?": "recipients:write"},
    ),
    "spellings": (
        whole(
            note_path=text(description="Relative to the vault's root."),
            any_path=text(description="Relative or absolute, such as C:\\a or /home/a."),
            pc_path=text(examples=["D:\\Work\\a.txt"]),
            mac_path=text(description="A path on macOS."),
            uri=text(description="A file:// URI."),
            any_uri=text(description="An https: or file: URI."),
        ),
        {
            "note_path": "relative-file:write",
            "any_path": W,
            "pc_path": "windows-file:write",
            "mac_path": "macos-file:write",
            "uri": "file-uri:write",
            "any_uri": "site:write",
        },
    ),
    "huge": (whole(path=TEXT, rest=ref("n0")) | HUGE, {"path": W}, "too large"),
}


def server(home, schemas):
    backend = Backend(home)
    tools = [
        {"name": name, "inputSchema": schema, "annotations": {"readOnlyHint": name[:4] == "read"}}
        for name, schema in schemas.items()
    ]
    uris = ["file:///{+where}", "notes://{path}"]
    backend.script(
        {
            "tools/list": {"tools": tools},
            "prompts/list": {"prompts": [{"name": "sum", "arguments": [{"name": "url"}]}]},
            "resources/list": {"resources": []},
            "resources/templates/list": {
                "resourceTemplates": [{"name": uri, "uriTemplate": uri} for uri in uris]
            },
        }
    )
    return ["--", *backend.command]


def uncommented(text):
    return re.sub(r'(?m)^# (?=\[|"\S+" = |(objects|addresses|requires) = )', "", text)


def bindings(entry):
    return dict(entry.addresses) | {b.selector: f"{b.kind}:{b.access}" for b in entry.objects}


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    return server(tmp_path_factory.mktemp("scan"), {name: TOOLS[name][0] for name in TOOLS})


@pytest.fixture(scope="module")
def draft(command):
    return run("scan", *command).out


@pytest.mark.parametrize("name", TOOLS)
def test_a_tools_bindings_are_drafted_as_comments(draft, name):
    _, expected, *notes = TOOLS[name]
    assert bindings(read_catalog(draft).tools[name]) == {}
    assert bindings(read_catalog(uncommented(draft)).tools[name]) == expected
    table = uncommented(draft).partition(f'[tools."{name}"]')[2].partition("\n\n")[0]
    comments = re.findall("(?m)^#.*", table)
    assert len(comments) == len(notes)
    assert all(note in comment for note, comment in zip(notes, comments, strict=True))


def test_each_spelling_gets_its_type(draft):
    types = {kind: type_.name for kind, type_ in read_catalog(uncommented(draft)).objects.items()}
    assert set(types.values()) == TYPES.keys()
    assert (types["amount"], types["force"]) == ("number", "name")


def test_prompts_and_templates_are_bound_for_reading(draft):
    catalog = read_catalog(uncommented(draft))
    assert bindings(catalog.prompts["sum"]) == {"url?": "site:read"}
    assert bindings(catalog.resources["file:///{+where}"]) == {"where": R}
    assert bindings(catalog.resources["notes://{path}"]) == {}


def test_an_uncommented_draft_has_no_drift_and_refuses_an_outside_bcc(draft, command, tmp_path):
    (tmp_path / "catalog.toml").write_text(uncommented(draft))
    assert run("scan", "--against", tmp_path, *command).out == "The catalog matches the server.\n"
    (tmp_path / "roles.csv").write_text("p, role:All, *, *\ng, kim, role:All, acme\n")
    (tmp_path / "addresses.csv").write_text("")
    (tmp_path / "objects.csv").write_text(
        "p, kim, acme, account, work, write\np, kim, acme, recipient, *@acme.example, write\n"
    )
    policy = read_folder(tmp_path).policy()

    def send(**more):
        arguments = {"account_name": "work", "recipients": ["al@acme.example"], **more}
        return decide(
            policy, Request(Caller("kim"), "acme", "send_email", arguments, selectors=None)
        )

    assert send(cc=None).allowed
    assert send(bcc=["eve@other.example"]).refusal.code == "object_not_granted"


def test_every_path_of_the_filesystem_server_is_bound(tmp_path):
    script = node_module("@modelcontextprotocol/server-filesystem/dist/index.js")
    tools = read_catalog(
        uncommented(run("scan", "--", program("node"), script, tmp_path).out)
    ).tools
    assert [name for name in tools if not tools[name].objects] == ["list_allowed_directories"]
    assert bindings(tools["move_file"]) == {"source": W, "destination": W}
    assert bindings(tools["read_multiple_files"]) == {"paths": R}


def test_drift_finds_selectors_that_match_nothing_and_arguments_that_nothing_binds(tmp_path):
    files = whole(files=many(whole(path=TEXT)))
    cases = {
        "renamed": (record(blind=many()), '"bcc?"'),
        "now_a_list": (files, '"files?.path"'),
        "now_objects": (files, '"files?"'),
        "no_longer_a_list": (whole(files=whole(path=TEXT)), '"files[].path"'),
        "free_form": (whole(options={"type": "object"}), '"options.path"'),
        "deep": (whole(root=ref("Node")) | NODE, '"root.children?[].children?[].path"'),
        "gained": (record(path=TEXT, backup_path=TEXT, fee={"type": "number"}), "path"),
        "reviewed": (record(path=TEXT, backup_path=TEXT), "path"),
    }
    catalog = 'groups = true\n[permissions]\nw = "W"\n[objects]\nfile = "path"\n'
    for name, (_, selector) in cases.items():
        catalog += f'[tools.{name}]\nrequires = ["w"]\nobjects = {{ {selector} = "file:write" }}\n'
        catalog += 'confirm = true\ndisabled = "INC-42"\n'
    catalog += '# Not bound: "other", "backup_path?"\n[tools.binds_nothing]\nrequires = ["w"]\n'
    (tmp_path / "catalog.toml").write_text(catalog)
    command = server(tmp_path, {name: cases[name][0] for name in cases} | {"binds_nothing": SEND})
    found = run("scan", "--against", tmp_path, "--json", *command).json["drift"]
    assert [(d["name"], d["code"], d["message"].split('"')[1]) for d in found[:-3]] == [
        ("renamed", "argument_gone", "bcc?"),
        ("now_a_list", "argument_gone", "files?.path"),
        ("now_objects", "argument_gone", "files?"),
        ("now_objects", "argument_unbound", "files[].path"),
        ("no_longer_a_list", "argument_gone", "files[].path"),
        ("deep", "argument_unbound", "root.path"),
        ("gained", "argument_unbound", "backup_path?"),
    ]


@pytest.mark.parametrize(
    ("kinds", "file"),
    [("", "file"), ('[objects] # ours\nfile = "name"\nsite = "url"\n', "file-path")],
)
def test_merges_keep_what_is_there_and_stay_valid_when_uncommented(tmp_path, kinds, file):
    before = (
        f'groups = true\n[tools.a]\nrequires = ["w"]\nconfirm = true\ndisabled = "INC-42"\n{kinds}'
        '[permissions]\nw = "W"\n'
    )
    (catalog := tmp_path / "catalog.toml").write_text(before)
    for name, tool in (("one", "move_file"), ("one", "formats"), ("two", "send_email")):
        command = server(tmp_path, {tool: TOOLS[tool][0]})
        assert run("scan", "--name", name, "--into", tmp_path, *command).code == 0
    after = catalog.read_text()
    assert set(before.splitlines()) <= set(after.splitlines())
    assert read_catalog(after).objects == read_catalog(before).objects
    merged = read_catalog(uncommented(after))
    assert (merged.groups, merged.tools["a"]) == (True, read_catalog(before).tools["a"])
    assert merged.permissions.keys() == {"w", "one:read", "one:write", "two:read", "two:write"}
    assert bindings(merged.tools["one/formats"])["c"] == f"{file}:write"
    assert merged.objects[file].name == "path"


def test_a_merge_names_the_kinds_to_add_to_an_inline_table(tmp_path):
    (catalog := tmp_path / "catalog.toml").write_text(
        'objects = { site = "url" }\n[tools.a]\npublic = true\n'
    )
    assert run("scan", "--name", "m", "--into", tmp_path, *server(tmp_path, {})).code == 0
    assert '# Add to objects, at the top of this file: "file" = "path"\n' in catalog.read_text()
