"""npm's oidc-provider as a company's identity provider, in a process of its own.

In a browser, its page has the field "Name", for a `sub`, and the button "Sign in".
"""

import subprocess

import httpx2

from tests.gateway.support import Gateway
from tests.mcp.support import NODE, node_module
from tests.support.needs import program

CLIENT_ID, CLIENT_SECRET = "rolegate", "provider-secret-for-tests-only"
SECRET_KEY = "the-same-secret-for-every-replica-of-a-test"


class IdentityProvider:
    """Accepts the redirect URI /sign-in/callback at any port of loopback."""

    def __enter__(self):
        node_module("oidc-provider")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([program("node"), NODE / "provider.mjs"], **pipes)
        self.issuer = self._process.stdout.readline().strip()
        assert self.issuer.startswith("http"), "the provider did not start"
        self._http = httpx2.Client(trust_env=False, timeout=60)
        self._accounts = {}
        return self

    def __exit__(self, *_):
        self._http.close()
        self._process.communicate(timeout=60)

    def settings(self, **changes):
        """Returns the table [sign_in]. A file must give the secret by `env` or `file`."""
        usual = {"issuer": self.issuer, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
        return usual | changes

    def gateway(self, home, sign_in=(), **settings):
        """Returns a Gateway that signs people in here. `sign_in` adds to that table."""
        return Gateway(
            home,
            variables={"SECRET": CLIENT_SECRET, "KEY": SECRET_KEY},
            secret_key={"env": "KEY"},
            sign_in=self.settings(client_secret={"env": "SECRET"}, **dict(sign_in)),
            **settings,
        )

    def account(self, sub, **claims):
        """Makes an account with a verified email, or changes its claims. None removes a claim."""
        usual = {"name": sub.title(), "email": f"{sub}@acme.example", "email_verified": True}
        claims = self._accounts.get(sub, usual) | claims
        self._accounts[sub] = {name: value for name, value in claims.items() if value is not None}
        self.set(accounts=self._accounts)

    def stop_vouching(self, sub):
        """Deletes the account, so that its refresh tokens get invalid_grant."""
        del self._accounts[sub]
        self.set(accounts=self._accounts)

    def set(self, **changes):
        """Changes the `state` in provider.mjs, such as `down`, and returns all of it."""
        return self._control("set", changes)

    def reset(self):
        self._accounts = {}
        self._control("reset", {})

    def jwt(self, sub, audience, scope=""):
        """Returns one of the provider's own access tokens, which has the account's claims."""
        return self._control("jwt", {"sub": sub, "audience": audience, "scope": scope})["jwt"]

    async def sign_in(self, browser, url, sub):
        """Opens a page in an httpx AsyncClient, signs in if asked, and returns the last page."""
        page = await browser.get(url, follow_redirects=True)
        if str(page.url).startswith(f"{self.issuer}/interaction/"):
            page = await browser.post(page.url, data={"login": sub}, follow_redirects=True)
        return page

    def _control(self, action, body):
        answer = self._http.post(f"{self.issuer}/control/{action}", json=body)
        return answer.raise_for_status().json()
