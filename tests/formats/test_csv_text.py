"""Which cells of an export get an apostrophe, so that a spreadsheet keeps them as text."""

import csv

from rolegate.common.text import csv_text


def cells(*values):
    return next(csv.reader([csv_text([values])]))


def test_ids_times_and_patterns_are_exported_as_they_are():
    ids = "01a2d3f4e5b6c7d8e9f0a1b2", "01a234567890123456789012-12345678", "dec3a4b5c6d7"
    ids += "550e8400-e29b-41d4-a716-446655440000", "00u1abcdEFGH2345", "key_0123456789012345"
    others = "2030-01-02 03:04:05Z", "2030-01-02T03:04:05Z", "*", "*@a.example", "/a/**", "a; b"
    assert cells(*ids, *others, 12) == [*ids, *others, "12"]


def test_no_text_becomes_a_formula_a_number_or_a_date():
    formulas = "=1+1", " =1", "+A1", "-a1b2c3d4e5", "@SUM(1)", "\t=1", "\N{FULLWIDTH EQUALS SIGN}1"
    numbers = "007", "123456789012", "1234567e8901", "12345678e-9", "(5)", "$5", ".5", "TRUE "
    dates = "2030-01-02", "12-dec-2030", "12december2030", "december-2030", "March 1", "1:30"
    for text in (*formulas, *numbers, *dates):
        assert cells(text)[0].startswith("'"), text
    assert cells("a; =1;2") == ["a;' =1;'2"]
