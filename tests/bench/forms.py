"""Measures of checks against protected patterns and a role's grants, with 10 and with 1,000.

Each check has a value of its own, and about half of them are refused.
"""

from random import Random

from tests.bench.company import WORKSPACE, Call
from tests.bench.groups import Grouped
from tests.bench.meter import BATCH, run_pass

SIZES = 10, 1000
PEOPLE = 100
FORMS = {
    "protected": "Protected paths below a granted folder",
    "folders": "Folders granted to a role",
    "own": "Folders with `{user}` granted to a role",
    "ranges": "Ranges of numbers granted to a role",
}


class Forms:
    """Each form has a kind and a tool of its own. Only the even places are granted."""

    def __init__(self, size, seed):
        self._places, self._seed, self._verdicts = range(0, 2 * size, 2), seed, {}

    def write(self, folder):
        protected = [f"/srv/{n + 1}/**" for n in self._places]
        kinds = dict.fromkeys(FORMS, '"path"') | {"ranges": '"number"'}
        kinds["protected"] = f'{{ type = "path", protected = {protected} }}'
        catalog = ["[permissions]", 'use = "Use"', "[objects]"]
        catalog += [f"{form} = {type_}" for form, type_ in kinds.items()]
        for form in FORMS:
            catalog += [f"[tools.{form}]", 'requires = ["use"]', f'objects.it = "{form}:read"']
        roles = ["p, role:Staff, *, use", "g, role:Member, role:Staff, *"]
        roles += [f"g, user-{n}, role:Member, {WORKSPACE}" for n in range(PEOPLE)]
        grants = ["protected, /srv/**"]
        for n in self._places:
            grants += [
                f"folders, /srv/{n}/**",
                f"own, /srv/{n}/{{user}}/**",
                f"ranges, {n}..{n + 1}",
            ]
        objects = [f"p, role:Staff, *, {grant}, read" for grant in grants]
        files = {"catalog.toml": catalog, "roles.csv": roles, "objects.csv": objects}
        for name, lines in files.items():
            (folder / name).write_text("\n".join([*lines, ""]))
        return folder

    def calls(self, form, count):
        random, calls = Random(self._seed), []
        for n in range(count):
            user, place = f"user-{random.randrange(PEOPLE)}", random.randrange(self._places.stop)
            value = f"{place}.{n + 1}" if form == "ranges" else f"/srv/{place}/{user}/{n}.txt"
            self._verdicts[value] = "object_not_granted" if place % 2 else "allowed"
            calls.append(Call(user, form, (), {"it": value}))
        return calls

    def verdict(self, call):
        return self._verdicts[call.arguments["it"]]


async def cost(lab, _):
    passes = {}
    for size in SIZES:
        forms = Forms(size, lab.seed)
        server = lab.fresh(forms, forms.write(lab.home()), kind=Grouped)
        server = await lab.enter_async_context(server)
        passes |= {(form, size): (server, forms.calls(form, lab.scale.checks)) for form in FORMS}

    async def sample():
        return {
            f"{form}_{size}": (await run_pass(server, "batch", calls, 4, BATCH))["cpu"]
            for (form, size), (server, calls) in sorted(passes.items())
        }

    await sample()
    return sample
