"""Key sets whose keys leave out `kid`, `use` or `alg`, and tokens that name no key."""

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed448, rsa

from rolegate.mcp.proxy import key_set
from rolegate.mcp.proxy.key_set import KeySet
from tests.mcp.issuer import identity_provider

pytestmark = pytest.mark.anyio

CLAIMS = {"sub": "mina", "exp": 2**40}
RSA, OTHER_RSA = (rsa.generate_private_key(65537, 2048) for _ in range(2))
KEYS = {"RS256": RSA, "RS512": RSA, "PS256": RSA, "EdDSA": ed448.Ed448PrivateKey.generate()}
KEYS["ES384"] = ec.generate_private_key(ec.SECP384R1())


def public(key, algorithm="RS256", **members):
    found = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
    return {name: value for name, value in found.items() if name != "key_ops"} | members


@pytest.fixture(scope="module")
def provider():
    with identity_provider() as provider:
        yield provider


@pytest.mark.parametrize("header", [{}, {"kid": "unlisted"}])
@pytest.mark.parametrize("algorithm", KEYS)
async def test_a_key_needs_only_its_required_members(provider, algorithm, header):
    broken = [7, {"kty": "RSA"}, {"kty": "RSA", "n": 1, "e": []}, {"kty": "EC", "crv": "P-384"}]
    provider.keys = [*broken, public(OTHER_RSA), *(public(key, name) for name, key in KEYS.items())]
    token = jwt.encode(CLAIMS, KEYS[algorithm], algorithm, header)
    assert await KeySet(f"{provider.url}/keys").claims(token) == CLAIMS


@pytest.mark.parametrize(
    "members", [{"use": "enc"}, {"key_ops": ["encrypt"]}, {"alg": "PS256"}, {"kid": "another"}]
)
async def test_the_members_that_a_key_has_still_bind(provider, members):
    provider.keys = [public(RSA, **members), public(OTHER_RSA)]
    with pytest.raises(jwt.InvalidSignatureError):
        await KeySet(f"{provider.url}/keys").claims(jwt.encode(CLAIMS, RSA, "RS256", {"kid": "a"}))


async def test_an_empty_member_binds_nothing(provider):
    provider.keys = [public(RSA, kid="a", key_ops=[], alg="", use=None)]
    token = jwt.encode(CLAIMS, RSA, "RS256", {"kid": "a"})
    assert await KeySet(f"{provider.url}/keys").claims(token) == CLAIMS


async def test_a_secret_in_a_key_set_signs_nothing(provider):
    provider.keys = [{"kty": "oct", "k": "c3Nz" * 11}]
    with pytest.raises(jwt.InvalidAlgorithmError):
        await KeySet(f"{provider.url}/keys").claims(jwt.encode(CLAIMS, "s" * 33, "HS256"))


async def test_a_new_key_with_no_id_is_found_but_not_sought_for_every_token(provider, monkeypatch):
    keys, token = KeySet(f"{provider.url}/keys"), jwt.encode(CLAIMS, RSA, "RS256")
    provider.keys, provider.agents = [public(OTHER_RSA)], []
    monkeypatch.setattr(key_set, "_REFETCH_AFTER", 3600)
    for _ in range(3):
        with pytest.raises(jwt.InvalidSignatureError):
            await keys.claims(token)
    assert len(provider.agents) == 1
    provider.keys = [public(RSA)]
    monkeypatch.setattr(key_set, "_REFETCH_AFTER", 0)
    assert await keys.claims(token) == CLAIMS
    with pytest.raises(jwt.InvalidSignatureError):
        await keys.claims(jwt.encode(CLAIMS, OTHER_RSA, "RS256"))
