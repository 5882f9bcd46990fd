"""The limit on a key's life in the form, and the marks in both lists of keys."""

from datetime import timedelta

import pytest

from rolegate.embedded import AsyncEngine
from tests.console.support import Person, host
from tests.support import tenants
from tests.support.keys import backdate, in_days
from tests.support.policies import append
from tests.support.rpc import call

pytestmark = pytest.mark.anyio


async def test_the_form_keeps_to_the_limit_and_the_lists_mark_old_keys(tmp_path):
    folder, database = tenants.write(tmp_path / "policy"), f"sqlite:///{tmp_path}/rolegate.db"
    async with AsyncEngine(folder, database=database, timeout=60) as engine:
        mina, adam = (Person(host(engine), user) for user in ("mina", "adam"))
        assert "has gone unused" in (await adam.open("keys", unused=1)).text
        old = await call(engine, "CreateApiKey", user="mina", workspace="acme", name="Forgotten")
        backdate(database, old.key.id, create_time=40)
        append(folder / "catalog.toml", "[keys]", 'max_age = "12h"')

        form = await (await mina.get("/admin/account/keys")).press("Make a key", workspace="acme")
        assert "A key may last at most 12 hours." in form.text
        assert form.offered["end."] == ["keep", "1h", "8h", "date"]
        typed = {"name": "Fresh", "access": "all"}
        late = {"end.": "date", "end_date.": str(in_days(2).date())}
        refused = await form.press("Make the key", typed | late)
        assert (refused.status, "A new key may last at most 12 hours" in refused.text) == (
            400,
            True,
        )
        assert (await form.press("Make the key", typed)).secret.startswith("rgk_")
        keys = (await call(engine, "ListApiKeys", user="mina")).keys
        [key] = [key for key in keys if key.name == "Fresh"]
        assert key.expire_time.ToDatetime() - key.create_time.ToDatetime() == timedelta(hours=12)

        for page in (await mina.get("/admin/account/keys"), await adam.open("keys")):
            assert ("Fresh" in page.text, page.text.count("Outlives the limit")) == (True, 1)
            unused = (await page.follow("Unused for 30 days")).text
            assert "Fresh" not in unused
            for words in ("Forgotten", "No end Outlives the limit", "None recorded Unused"):
                assert words in unused
