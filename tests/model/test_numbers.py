from random import Random

import pytest

from rolegate.model import numbers
from rolegate.model.errors import Malformed


@pytest.mark.parametrize(
    ("given", "read"),
    [
        *[(500, "500"), (500.0, "500"), ("500", "500"), ("500.00", "500"), (0.1, "0.1")],
        *[(-0.0, "0"), ("-0", "0"), ("-0.50", "-0.5"), (1e-7, "0.0000001"), (1e15, "1" + "0" * 15)],
        (2**53 - 1, "9007199254740991"),
    ],
)
def test_a_number_is_read_exactly(given, read):
    assert numbers.number(given) == read


def test_a_doubtful_number_is_refused():
    doubtful = [True, False, None, [], {}, float("nan"), float("inf"), 2**53, 1e300, 0.1 + 0.2]
    doubtful += ["500.00000000000000001", "9007199254740993", "NaN", "1e3", "1_000", "1,000", "010"]
    doubtful += ["", " 5", "5 ", "5\n", "+5", "0x10", ".5", "5.", "\u0665", "9" * 5000, 10**5000]
    assert [n for n, given in enumerate(doubtful) if numbers.number(given) is not None] == []


def test_a_decimal_gets_the_same_reading_as_text_and_as_a_float():
    random = Random(1)
    for _ in range(2000):
        text = f"{random.randrange(10 ** random.randint(1, 9))}.{random.randrange(10**6):06}"
        assert numbers.number(text) == numbers.number(float(text)) == text.rstrip("0").rstrip(".")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *[("<=500", "0..500"), ("<= 500", "0..500"), ("\u2264500", "0..500"), ("5..5", "5")],
        *[
            ("0 .. 99.50", "0..99.5"),
            ("-10..-1", "-10..-1"),
            ("0.5..1.5", "0.5..1.5"),
            ("*", "*"),
            ("1.23400", "1.2340"),
        ],
    ],
)
def test_a_range_has_one_spelling(written, meant):
    assert numbers.pattern(written) == numbers.pattern(meant) == meant


@pytest.mark.parametrize(
    "written",
    [
        "<500",
        ">=5",
        "..500",
        "5..",
        "0...5",
        "0-500",
        "500..0",
        "<=-1",
        "<=1.000",
        "1.234..5000",
        "$500",
        "1..2..3",
    ],
)
def test_an_unclear_range_is_an_error(written):
    with pytest.raises(Malformed, match=r"LOW\.\.HIGH|holds no number|two ways"):
        numbers.pattern(written)
