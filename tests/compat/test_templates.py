"""A host application that replaced a template with its copy of the released one."""

import re
import shutil

import pytest
from jinja2 import UndefinedError
from starlette.datastructures import QueryParams

from rolegate.console import _words
from rolegate.console._screen import Paging, Screen
from rolegate.embedded import AsyncEngine
from rolegate.store.shipped import SHIPPED
from tests.compat.commits import FIRST
from tests.mcp.oauth.support import APPS, Host, submit, words

pytestmark = pytest.mark.anyio


async def use_each_page(host):
    app, mina = await host.app(), host.browser()
    await app.connect(workspace=["acme", "globex"])
    assert (await mina.get(APPS, params={"remove": app.id})).status_code == 200
    assert "Choose at least one" in words(await submit(mina, APPS, action="narrow", app=app.id))
    await submit(mina, APPS, action="remove", app=app.id)
    assert "is removed" in words(await mina.get(APPS))


async def test_each_released_template_works_among_todays(commit, release, named, tmp_path):
    package = "mcp/oauth" if commit == FIRST else "_pages"
    templates = sorted((release / "service/rolegate" / package / "templates").iterdir())
    assert templates
    async with AsyncEngine(SHIPPED, database=f"sqlite:///{tmp_path}/rolegate.db") as engine:
        for template in templates:
            (folder := tmp_path / template.stem).mkdir()
            shutil.copy(template, folder)
            try:
                await use_each_page(Host(engine, templates=folder))
            except UndefinedError as error:  # a value that the template reads is gone
                assert re.findall(r"'(\w+)'", str(error))[-1] in named, template.name


def test_the_helpers_that_released_console_templates_use_are_there(commit, release, named):
    helpers = {"words": _words, "screen": Screen, "paging": Paging(QueryParams())}
    templates = release.glob("service/rolegate/console/templates/console/*.html")
    text = " ".join(template.read_text() for template in templates)
    used = set(re.findall(r"\b(words|screen|paging)\.(\w+)", text))
    assert used or commit == FIRST  # which had no console
    assert {name for helper, name in used if not hasattr(helpers[helper], name)} <= named
