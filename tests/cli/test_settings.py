"""No flag or variable is silently ignored, and no policy is taken that was not named."""

import pytest
import typer

from rolegate.cli.app import app
from rolegate.demo.__main__ import app as demo
from rolegate.store.shipped import SHIPPED
from tests.cli.in_process import run

CHECK = "check", "mina", "acme", "sendEmail", "--policies", SHIPPED


def commands(command, words=()):
    if not hasattr(command, "commands"):
        yield words, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, (*words, word))


def test_every_flag_of_every_command_counts_twice_or_is_an_error():
    walked = set()
    programs = map(typer.main.get_command, (app, demo))
    for words, command in (found for program in programs for found in commands(program)):
        for flag in (p for p in command.params if p.param_type_name == "option"):
            name = flag.opts[0]
            twice = [name, name] if flag.is_flag else [name, "1", f"{name}=2"]
            context = command.context_class(command)
            if flag.multiple:
                assert command.make_parser(context).parse_args(twice)[0][flag.name] == ["1", "2"]
            else:
                with pytest.raises(Exception, match=f"^{name} is given 2 times"):
                    command.parse_args(context, twice)
            walked.add(" ".join([*words, name]))
    assert "--maildir" in walked
    assert {"serve --listen", "keys create --expires-in", "import casbin --force"} <= walked


def test_a_repeated_flag_stops_the_command():
    ran = run(*CHECK, "--policies", SHIPPED)
    assert (ran.code, ran.out) == (2, "") and "--policies is given 2 times" in ran.err


def test_the_flags_of_a_guarded_program_are_its_own():
    ran = run("scan", "no-such-program", "--name", "a", "--name", "b")
    assert "no-such-program" in ran.err and "2 times" not in ran.err


def test_each_value_of_a_repeated_argument_is_checked():
    own, other = ("--arg", "from=support@acme.example"), ("--arg", "from=ceo@acme.example")
    assert [run(*CHECK, *a).code for a in (own, own + other, other + own)] == [0, 1, 1]
    twice = '{"from": "ceo@acme.example", "from": "support@acme.example"}'
    assert run(*CHECK, "--arguments", twice).code == 2


@pytest.mark.parametrize(
    ("line", "variables", "words"),
    [
        ("members remove a b --as olga --actor x", {}, "--actor has no effect beside --as"),
        ("export out --state s", {"ROLEGATE_DATABASE": "sqlite:///a"}, "beside ROLEGATE_DATABASE"),
        ("apply --policies p --state s --database d", {}, "--state has no effect"),
        ("migrate --state s --database d", {}, "--state has no effect"),
        ("apply --policies p --rename-clashes", {}, "--rename-clashes needs --shared-only"),
        ("scan --against c --prefix p -- true", {}, "--prefix has no effect"),
        ("history --include-former", {}, "--include-former needs --workspace"),
        ("who-can t w --include-former", {}, "--include-former needs --at"),
        ("matrix --csv", {"ROLEGATE_JSON": "1"}, "give --csv or --json, not both"),
        ("matrix --csv", {"ROLEGATE_JSON": "0"}, "no policy is named"),
        ("diff a b --markdown --json", {}, "give --markdown or --json, not both"),
        ("tools a b --policies p --server-tls", {}, "--server-tls needs --server"),
        ("keys revoke-user a", {"ROLEGATE_AS": "vera"}, "unset ROLEGATE_AS"),
        ("validate", {"ROLEGATE_POLICIES": "p", "ROLEGATE_RULES": "database"}, "give --database"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_an_error(line, variables, words):
    ran = run(*line.split(), **variables)
    assert ran.code == 2 and words in ran.err, ran.err


@pytest.mark.parametrize(
    ("line", "name", "meant"),
    [
        ("serve", "ROLEGATE_FRONTEND_TOKENS", "ROLEGATE_FRONTEND_TOKEN"),
        ("serve", "ROLEGATE_FRONT_END_TOKEN_FILE", "ROLEGATE_FRONTEND_TOKEN_FILE"),
        ("serve", "rolgate_frontend_token", "ROLEGATE_FRONTEND_TOKEN"),
        ("serve", "ROLEGATE_CLIENT_CA", "ROLEGATE_TLS_CLIENT_CA"),
        ("serve", "ROLEGATE_TLS_CLIENT_CA_FILE", "ROLEGATE_TLS_CLIENT_CA"),
        ("keys create a b c", "ROLEGATE_SCOPES", "ROLEGATE_SCOPE"),
    ],
)
def test_a_misspelt_variable_is_an_error(line, name, meant):
    ran = run(*line.split(), **{name: "x"})
    assert ran.code == 2 and f"no variable {name}; did you mean {meant}?" in ran.err


def test_other_variables_are_left_alone():
    others = {
        "ROLEGATE_SERVICE_HOST": "from Kubernetes",
        "ROLEGATE_PORT_50051_TCP": "from Kubernetes",
        "ROLEGATE_TLS_CLIENT_CA": "for serve",
        "ROLEGATE_UPSTREAM_HEADER_TOKEN": "for proxy",
        "ROLEGATE_ADMIN_TOKEN": "a",
        "ROLEGATE_ADMIN_TOKEN_OLD": "a script's own",
    }
    assert run(*CHECK, "--arg", "from=support@acme.example", **others).code == 0


@pytest.mark.parametrize(
    "line",
    [
        "serve",
        "validate",
        "test",
        "matrix",
        "check vera acme whoAmI",
        "tools vera acme",
        "whoami vera acme",
        "explain vera acme whoAmI",
        "who-can whoAmI acme",
        "who-can whoAmI acme --at 1d",
        "replay -",
    ],
)
def test_no_command_takes_the_shipped_policy_by_itself(line):
    ran = run(*line.split())
    assert (ran.code, ran.out) == (2, "")
    assert "give --policies DIR" in ran.err and "rolegate init" in ran.err
