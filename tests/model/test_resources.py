"""Which catalog entry a resource's URI falls under."""

import pytest

from rolegate.model.catalog import Catalog, Entry

URIS = ["d://pages/{name}", "d://pages/payroll", "d://x/{a}/{b}", "d://x/secret/{b}"]
CATALOG = Catalog({}, {}, resources={uri: Entry(uri, ()) for uri in URIS})


@pytest.mark.parametrize(
    ("uri", "entry", "values"),
    [
        ("d://pages/payroll", "d://pages/payroll", {}),
        ("d://pages/Payroll-2", "d://pages/{name}", {"name": "Payroll-2"}),
        ("d://pages/caf%C3%A9%20menu", "d://pages/{name}", {"name": "café menu"}),
        ("d://x/ana%40acme.example/1", "d://x/{a}/{b}", {"a": "ana@acme.example", "b": "1"}),
    ],
)
def test_a_uri_falls_under_the_one_entry_that_it_fits(uri, entry, values):
    assert CATALOG.resource(uri) == (CATALOG.resources[entry], values)


@pytest.mark.parametrize(
    "uri",
    [
        "d://pages/%70ayroll",
        "d://pages/%2570ayroll",
        "d://pages/Payroll",
        "d://pages/ｐayroll",
        "d://pages/pay\troll",
        "d://pages/payroll ",
        "d://pages/payroll\n",
        "d://pages/payroll%00",
        "d://pages/payroll?x",
        "d://pages/payroll#x",
        "d://x/secret/1",
        "d://x/%73ecret/1",
        "d://x/../admin",
        "d://x/.\t./admin",
        "d://x/%2e%2E/admin",
        "d://x/a%2Fb/c",
        "d://x/a\\b/c",
        "D://PAGES/other",
    ],
)
def test_no_spelling_gets_past_a_stricter_entry_or_out_of_a_template(uri):
    assert CATALOG.resource(uri) is None
