"""Tokens with made-up key ids, which make the proxy fetch its issuer's keys."""

import asyncio
import threading

import jwt
import pytest

from rolegate.client import Unavailable
from rolegate.mcp.proxy import auth, key_set
from tests.mcp.issuer import identity_provider
from tests.mcp.proxy.test_proxy_http import AUDIENCE, ISSUER, SIGNING_KEY, signed
from tests.mcp.support import until

pytestmark = pytest.mark.anyio


async def test_unknown_keys_cause_one_fetch_and_hold_up_no_good_token(monkeypatch):
    made_up = [jwt.encode({}, SIGNING_KEY, "ES256", {"kid": f"k{n}"}) for n in range(60)]
    with identity_provider() as provider:
        keys = f"{provider.url}/keys"
        issuer = auth.Issuer(url=ISSUER, audiences=[AUDIENCE], jwks_url=keys, user_claim="sub")
        verifier = auth.BearerVerifier(None, issuer)
        assert set(await asyncio.gather(*map(verifier.verify_token, made_up))) == {None}
        assert len(provider.agents) <= 2
    fetches, gives_up = [], threading.Event()

    def hang(keys):
        fetches.append(keys)
        gives_up.wait(60)
        raise jwt.PyJWKClientConnectionError("timed out")

    monkeypatch.setattr(key_set._LocalFetcher, "fetch_data", hang)
    monkeypatch.setattr(key_set, "_RETRY_AFTER", 60)
    monkeypatch.setattr(key_set, "_REFETCH_AFTER", 0)
    flood = asyncio.gather(*map(verifier.verify_token, made_up), return_exceptions=True)
    await until(lambda: fetches)
    assert await verifier.verify_token(signed())
    assert not flood.done()
    gives_up.set()
    assert ({type(outcome) for outcome in await flood}, len(fetches)) == ({Unavailable}, 1)
