"""The JWTs of `auth = "identity"`, as a server that knows only the key set reads them."""

import time

import httpx2
import jwt
import pytest
from starlette.applications import Starlette

from rolegate.client import Caller, InvalidRequest
from rolegate.embedded import AsyncEngine
from rolegate.gateway.identity import Identities
from rolegate.gateway.keys import Keys
from rolegate.mcp.proxy.settings import Person
from rolegate.mcp.proxy.upstream.settings import UpstreamError
from rolegate.v1.suspension_pb2 import SuspendPersonRequest
from tests.support import company
from tests.support.policies import append, edit
from tests.support.templates import migrated

pytestmark = pytest.mark.anyio

GATEWAY, CRM = "https://mcp.acme.example", "https://crm.internal/mcp"
KEYS = Keys("the secret that the replicas share")


@pytest.fixture
def policies(tmp_path):
    return company.write(tmp_path / "policy")


@pytest.fixture
async def engine(policies, tmp_path):
    migrated(database := f"sqlite:///{tmp_path}/rolegate.db")
    async with AsyncEngine(policies, database=database, timeout=20) as engine:
        yield engine


@pytest.fixture
def crm(engine):
    return Identities(engine, GATEWAY, KEYS).auth(CRM)


async def token_of(auth):
    echo = httpx2.MockTransport(lambda r: httpx2.Response(200, text=r.headers["authorization"]))
    async with httpx2.AsyncClient(auth=auth, transport=echo) as http:
        return (await http.post(CRM)).text.removeprefix("Bearer ")


async def verified(token, keys=KEYS):
    """The claims, by the key set of another replica."""
    replica = httpx2.ASGITransport(Starlette(routes=Identities(None, GATEWAY, keys).routes))
    async with httpx2.AsyncClient(transport=replica) as http:
        key_set = (await http.get(f"{GATEWAY}/.well-known/jwks.json")).json()
    assert [set(key) for key in key_set["keys"]] == [{"kty", "crv", "x", "y", "kid", "use", "alg"}]
    key = jwt.PyJWKSet.from_dict(key_set)[jwt.get_unverified_header(token)["kid"]]
    return jwt.decode(token, key, ["ES256"], issuer=GATEWAY, audience=CRM)


async def claims_of(auth):
    return await verified(await token_of(auth))


async def test_it_names_the_person_and_the_groups_that_the_policy_knows(crm):
    claims = await claims_of(crm.auth_for(Person("kim", "acme", ["contractors", "choir"])))
    assert 0 < claims.pop("exp") - time.time() <= 300
    assert claims.pop("iat") < time.time()
    person = {"sub": "kim", "workspace": "acme", "groups": ["contractors", "ops"]}
    assert claims == {"iss": GATEWAY, "aud": CRM, **person}
    assert (await claims_of(crm.auth_for(Person("kim", "globex"))))["groups"] == []


async def test_another_secret_gives_another_key(crm):
    with pytest.raises(KeyError):
        await verified(await token_of(crm.auth_for(None)), Keys("another secret"))


async def test_a_change_of_groups_counts_on_the_next_request(crm, policies):
    auth = crm.auth_for(Person("kim", "acme"))
    assert (await claims_of(auth))["groups"] == ["ops"]
    edit(policies / "roles.csv", "g, kim, group:ops", "g, kim, group:contractors")
    assert (await claims_of(auth))["groups"] == ["contractors"]


async def test_a_token_is_reused_for_a_minute_at_most(engine):
    now = 60_000
    auth = Identities(engine, GATEWAY, KEYS, lambda: now).auth(CRM).auth_for(Person("kim", "acme"))
    first = await token_of(auth)
    now += 59
    assert await token_of(auth) == first
    now += 1
    assert jwt.decode(await token_of(auth), options={"verify_signature": False})["exp"] == now + 300


async def test_nothing_is_sent_in_an_outage_or_for_someone_suspended(crm, engine, policies):
    auth = crm.auth_for(Person("kim", "acme"))
    await token_of(auth)
    await engine.call(
        engine.admin.SuspendPerson, SuspendPersonRequest(user="kim", workspace="acme")
    )
    with pytest.raises(UpstreamError, match="suspended") as raised:
        await token_of(auth)
    assert not raised.value.sent
    edit(policies / "catalog.toml", "[permissions]", "[unreadable")
    with pytest.raises(UpstreamError, match="groups cannot be read"):
        await token_of(crm.auth_for(Person("olga", "acme")))


async def test_the_gateways_own_token_names_what_no_user_or_workspace_can_be_called(crm, engine):
    claims = await claims_of(crm.auth_for(None))
    assert claims["groups"] == []
    for user, workspace in ((claims["sub"], "acme"), ("kim", claims["workspace"])):
        with pytest.raises(InvalidRequest):
            await engine.check(Caller(user), workspace, "read", {})


async def test_groups_that_do_not_fit_in_a_header_are_left_out_whole(crm, policies):
    groups = [f"{number:036}" for number in range(1000)]  # as long as Entra's ids
    append(policies / "roles.csv", "".join(f"g, group:{g}, role:Reader, acme\n" for g in groups))
    assert (await claims_of(crm.auth_for(Person("zoe", "acme", groups[:100]))))["groups"] == groups[
        :100
    ]
    token = await token_of(crm.auth_for(Person("zoe", "acme", groups)))
    claims = await verified(token)
    assert len(token) < 6000 and claims["groups_omitted"] and "groups" not in claims


def test_a_server_whose_url_is_the_same_is_not_restarted():
    identities = Identities(None, GATEWAY, KEYS)
    assert identities.auth(CRM) == identities.auth(CRM) != identities.auth(f"{CRM}/other")
