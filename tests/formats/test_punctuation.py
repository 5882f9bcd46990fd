"""Names with commas, quotes, "#" and lone brackets, in files and in the lines that are shown."""

import csv
import io

import casbin
import pytest
from casbin.persist.adapter import load_policy_line
from hypothesis import given, settings
from hypothesis import strategies as st

from rolegate.common.rule_lines import split_line
from rolegate.formats.rule_file import RuleFile, write_rule, write_rules
from rolegate.model.rules import Grant, line_of, stored_cells
from rolegate.store.shipped import SHIPPED

PIECES = [*" ,;\"'#[]()\\%aé", ", ", "%2C", " #"]
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join).map(str.strip)
GRANTS = st.builds(
    lambda user, name: Grant(user, "acme", "thing", name, "read"), *[NAMES.filter(bool)] * 2
).filter(lambda grant: "###" not in grant.user + grant.pattern)  # a column that is too narrow


def read(text):
    file, _ = RuleFile("objects").edited(text)
    return [*file.rules()], [str(problem) for problem in file.problems]


@settings(max_examples=200, derandomize=True)
@given(GRANTS)
def test_every_line_that_is_written_reads_back_the_same(grant):
    assert read(write_rule(grant)) == read(write_rules("objects", [grant])) == ([grant], [])
    assert tuple(split_line(line_of(grant))) == grant.cells()


@settings(max_examples=200, derandomize=True)
@given(GRANTS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_a_spreadsheets_line_is_never_misread(grant, delimiter, quoting):
    csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(grant.cells())
    rules, problems = read(text.getvalue())
    if problems:  # it may have dropped the quotes that a lone "#" needs
        assert quoting == csv.QUOTE_MINIMAL and "#" in f"{grant.user} {grant.pattern}".split()
    assert rules == ([] if problems else [grant])


@settings(max_examples=200, derandomize=True)
@given(GRANTS)
def test_stock_casbin_loads_an_export_cell_for_cell(grant):
    model = casbin.Enforcer.new_model(str(SHIPPED / "objects.conf"))
    load_policy_line(write_rules("objects", [grant]).strip(), model)
    assert model["p"]["p"].policy == [stored_cells(grant)[1:]]


@pytest.mark.parametrize(
    ("cell", "meant"),
    [
        ("#general", "#general"),
        ('"#general"', "#general"),
        ("Team #2", "Team #2"),
        ('"Team # 2"', "Team # 2"),
        ('"27"" monitors"', '27" monitors'),
        ('" ""Team #2"""', "Team #2"),  # `, "Team #2"` after a trip through a spreadsheet
        ("1) Drafts", "1) Drafts"),
        ("Sales*%2C EMEA", "Sales, EMEA"),
        ("Sales%2C EMEA", "Sales%2C EMEA"),
    ],
)
def test_a_cell_means_what_was_typed_and_a_comment_can_still_follow(cell, meant):
    line = f'p, kim, acme, thing, {cell}, read #old, "new"'
    assert read(line) == ([Grant("kim", "acme", "thing", meant, "read")], [])


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("Sales, EMEA", "put straight quotes"),
        ("\u201cSales, EMEA\u201d", "put straight quotes"),
        ('27" monitors', "double any inside it"),
        ('" ""Sales"," EMEA"""', "a spreadsheet has split a quoted cell"),
        ("#NAME?", "a spreadsheet's error"),
        ("Team # 2", "put quotes around its cell"),
        ("a*%41", 'holds "*%"'),
        ("*%28a*%29", 'holds "*%"'),  # balanced brackets have one spelling
    ],
)
def test_a_doubtful_cell_is_an_error_that_says_what_to_do(cell, words):
    rules, [problem] = read(f"p, kim, acme, thing, {cell}, read")
    assert not rules and words in problem
