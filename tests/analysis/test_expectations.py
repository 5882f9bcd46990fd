import pytest

from rolegate.analysis.expectations import failures
from rolegate.formats.expectations_file import read_expectations
from rolegate.model.problems import InvalidPolicy
from rolegate.store.files.folder import parse_folder
from tests.support import company

CATALOG = """
[permissions]
read = "Read"
send = "Send"
[tools.me]
public = true
[tools.list]
requires = ["read"]
[tools.send]
requires = ["send"]
addresses = { from = "write" }
[prompts.digest]
requires = ["send"]
[resources."mail://{box}"]
requires = ["send"]
addresses = { box = "read" }
"""
POLICY = parse_folder(
    {
        "catalog.toml": CATALOG,
        "roles.csv": "p, role:V, *, read\np, role:O, *, *\ng, vi, role:V, w\ng, ol, role:O, w",
        "addresses.csv": "p, ol, w, ol@a.example, write",
    },
    [],
).policy()

VI = '[[tests]]\nuser = "vi"\nworkspace = "w"\n'
OL = '[[tests]]\nuser = "ol"\nworkspace = "w"\ntools = ["me", "list", "send"]\n'
OL_FULL = OL + 'prompts = ["digest"]\nresources = ["mail://{box}"]\n[[tests.calls]]\n'
STRANGER = '[[tests]]\nuser = "vii"\nworkspace = "w"\ntools = ["me"]\n'


def failed(text, policy=POLICY):
    return [f.message for expected in read_expectations(text) for f in failures(policy, expected)]


@pytest.mark.parametrize(
    "text",
    [
        VI + 'tools = ["me", "list"]',
        'version = 1\n[groups.g]\ntools = ["me"]\n' + VI + 'groups = ["g"]\ntools = ["list"]',
        VI + 'scopes = []\ntools = ["me"]',
        STRANGER + "member = false",
        OL_FULL + 'tool = "send"\narguments = { from = ["OL@a.example"] }\nexpect = "allowed"',
        OL_FULL + 'resource = "mail://x@a.example"\nexpect = "address_not_granted"',
        OL_FULL + 'prompt = "digest"\nexpect = "allowed"',
    ],
)
def test_a_true_expectation_passes(text):
    assert failed(text) == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (VI + 'tools = ["me"]', "list is not listed here, but is allowed"),
        (VI + 'tools = ["list"]', "me is not listed here, but is public"),
        (VI + "tools = []", "me is not listed here"),
        (VI + 'tools = ["me", "list", "send"]', "send should be allowed. Refused (missing_perm"),
        (VI + 'tools = ["me", "list", "lst"]', 'no tool "lst"; did you mean "list"?'),
        (VI + 'tools = ["*"]', 'no tool "*"'),
        (VI + 'tools = ["me"]\nscopes = ["raed"]', 'the scope "raed" is no permission'),
        (VI + 'tools = ["me", "list"]\nmember = false', "should not be a member"),
        (STRANGER, "vii is not a member of w"),
        (OL, "prompt digest is not listed here"),
        (OL_FULL + 'tool = "send"\nexpect = "address_not_granted"', "Refused (address_required)"),
        (OL_FULL + 'tool = "sned"\nexpect = "missing_permission"', "Refused (unknown_tool)"),
        (OL_FULL + 'tool = "list"\nexpect = "missing_permission"', "but is allowed"),
        (
            OL_FULL + f'tool = "send"\narguments.from = {["a"] * 101}\nexpect = "invalid_address"',
            "over the limit of 100 addresses",
        ),
    ],
)
def test_a_false_or_misspelt_expectation_fails_with_its_reason(text, reason):
    assert reason in failed(text)[0]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 0, "there are no tests"),
        ("tests = []", 0, "there are no tests"),
        ("version = 2\nnew = 1", 1, "reads only version 1"),
        ('version = "1"', 1, "version is not a whole number"),
        ('[tests]\nuser = "vi"', 1, "write [[tests]]"),
        ('[[test]]\nuser = "vi"', 1, 'did you mean "tests"?'),
        (VI, 1, "does not say what is allowed"),
        (STRANGER + VI + 'tools = []\nscope = ["read"]', 9, 'did you mean "scopes"?'),
        (STRANGER + '[[tests]]\nworkspace = "w"\ntools = []', 5, "user is missing"),
        ('[[tests]]\nuser = "vi"\nworkspace = ""\ntools = []', 3, "workspace is empty"),
        ('[[tests]]\nuser = "vi "\nworkspace = "w"\ntools = []', 2, "padded with spaces"),
        (VI + 'tools = "me"', 4, "not a list of names"),
        (VI + 'groups = ["g"]', 4, 'unknown group "g"'),
        ('[groups]\ng = ["me"]\n' + STRANGER, 2, "write [groups.NAME]"),
        (STRANGER + 'member = "false"', 5, "not true or false"),
        (OL_FULL + 'tool = "send"', 7, "expect is missing"),
        (OL_FULL + 'expect = "unknown_tool"', 7, "tool is missing"),
        (OL_FULL + 'tool = "send"\nexpect = ""', 9, "expect is empty"),
        (OL_FULL + 'tool = "send"\nexpect = "refused"', 9, "write one of allowed, "),
        (OL_FULL + 'tool = "me"\nprompt = "digest"\nexpect = "allowed"', 7, "has both"),
        (OL_FULL + 'tool = "me"\nexpect = "allowed"\nscopes = []', 10, 'unknown key "scopes"'),
        (OL_FULL + 'tool = "me"\nexpect = "allowed"\narguments = 1', 10, "not a table"),
        (OL_FULL + 'tool = "me"\nexpect = "allowed"\nconfirmed = "no"', 10, "not true or false"),
        (VI + 'groups = ["ops"]', 4, "write asserted_groups for the user's own"),
        (STRANGER + 'asserted_groups = "ops"', 5, "not a list of names"),
        (STRANGER + 'asserted_groups = ["group:ops"]', 5, 'may not start with "group:"'),
        (STRANGER + "at = 2027-01-02T09:00:00", 5, "has a time but no time zone"),
        (STRANGER + 'at = "02/01/2027"', 5, "not a date in the form YYYY-MM-DD"),
        (STRANGER + "at = 20270102", 5, "not a date in the form YYYY-MM-DD"),
        (STRANGER + "at = 09:00:00", 5, "not a date in the form YYYY-MM-DD"),
    ],
)
def test_a_forgotten_or_empty_field_is_an_error_at_its_line(text, line, words):
    with pytest.raises(InvalidPolicy) as raised:
        read_expectations(text)
    [problem] = raised.value.problems
    assert problem.line == line and words in str(problem)


COMPANY = parse_folder(
    {
        "catalog.toml": company.CATALOG,
        "roles.csv": company.ROLES,
        "addresses.csv": company.ADDRESSES,
        "objects.csv": company.OBJECTS,
    },
    [],
).policy()
READS = 'workspace = "acme"\nresources = ["file:///{+path}"]\ntools = ["read", "log"]\n'
STAFF = READS.replace('"log"', '"log", "move", "erase", "fetch", "send"')
ZED = f'[[tests]]\nuser = "zed"\n{READS}'
LEE = f'[[tests]]\nuser = "lee"\n{STAFF}'
KIM = f'[[tests]]\nuser = "kim"\n{STAFF}[[tests.calls]]\n'
ERASE = KIM + 'tool = "erase"\narguments.path = "/projects/a"\n'
SEND = (
    KIM + 'tool = "send"\narguments.from = "help@acme.example"\narguments.to = "a@acme.example"\n'
)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (ZED + 'asserted_groups = ["contractors"]', None),
        (ZED + 'asserted_groups = ["contractors", "opps"]', 'did you mean "ops"?'),
        (ZED + 'asserted_groups = ["ops"]', "move is not listed here"),
        (ZED.replace("zed", "group:contractors"), "name a group in asserted_groups"),
        (LEE, "give `at` an instant before"),
        (LEE + "at = 2020-01-01", None),
        (LEE + "at = 2020-01-02T00:59:59+01:00", None),
        (LEE + 'at = "2020-01-01 23:59 UTC"', None),
        (LEE + "at = 2020-01-02", "lee is not a member"),
        (ERASE + 'expect = "confirmation_required"', None),
        (ERASE + 'confirmed = true\nexpect = "allowed"', None),
        (ERASE + 'expect = "allowed"', "Refused (confirmation_required)"),
        (KIM + 'tool = "shell"\nexpect = "tool_disabled"', None),
        (KIM + 'tool = "log"\nexpect = "object_required"', None),
        (KIM + 'tool = "log"\narguments.query.repo = 7\nexpect = "object_not_granted"', None),
        (SEND + 'expect = "allowed"', None),
        (SEND + 'arguments.files = [{ path = "/projects/../x" }]\nexpect = "invalid_object"', None),
    ],
)
def test_expectations_know_groups_objects_instants_and_confirmation(text, reason):
    found = failed(text, COMPANY)
    assert reason in found[0] if reason else found == []
