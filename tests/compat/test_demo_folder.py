"""The folder of a released `rolegate demo` opens as it was."""

import httpx2

from tests.compat.commits import latest_release
from tests.support.demo import Demo
from tests.support.services import sql

TABLES = ("casbin_rule", "casbin_address_rule", "rolegate_catalog", "rolegate_decision")


@latest_release
def test_the_demo_adds_no_team_to_a_released_demos_folder(released, tmp_path):
    def seen(**variables):
        try:
            demo.start(**variables)
            people = httpx2.get(f"{demo.url}/sign-in", timeout=60).text.count("<button")
            assert "approval" not in httpx2.get(demo.url, timeout=60).text
        finally:
            demo.stop()
        return people, [sql(database, f"SELECT * FROM {table}") for table in TABLES]

    demo = Demo(tmp_path)
    database = f"sqlite:///{demo.state}/demo/rolegate.db"
    assert seen(**released) == seen()
