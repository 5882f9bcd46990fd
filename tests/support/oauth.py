"""An OAuth client's steps, as RPCs."""

from base64 import urlsafe_b64encode
from hashlib import sha256

from rolegate.client import Caller
from rolegate.v1 import oauth_pb2
from tests.support.rpc import call

VERIFIER = "v" * 43
CHALLENGE = urlsafe_b64encode(sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
RESOURCE = "https://mail.example/mcp"
CALLBACK = "https://assistant.example/callback"


class App:
    """Registers itself. Each step takes the fields in which it differs from the usual."""

    def __init__(self, client, resource=RESOURCE, **fields):
        usual = {
            "name": "Assistant",
            "redirect_uris": [CALLBACK],
            "auth_method": oauth_pb2.CLIENT_AUTH_METHOD_CLIENT_SECRET_POST,
            "refreshes": True,
        }
        registered = call(client, "RegisterClient", **usual | fields)
        self.client, self.resource = client, resource
        self.id, self.secret = registered.client.id, registered.secret
        self.credentials = {"id": self.id, "secret": self.secret}

    def ask(self, **fields):
        usual = {"redirect_uri": CALLBACK, "code_challenge": CHALLENGE, "resource": self.resource}
        return call(self.client, "StartAuthorization", client_id=self.id, **usual | fields).id

    def code(self, id=None, scopes=None, **fields):
        access = {"whole_role": True} if scopes is None else {"scopes": {"permissions": scopes}}
        usual = {"id": id or self.ask(), "user": "mina", "workspaces": ["acme"]}
        return call(self.client, "ApproveAuthorization", **usual | access | fields).code

    def exchange(self, code, via=None, **fields):
        usual = {
            "client": self.credentials,
            "code_verifier": VERIFIER,
            "redirect_uri": CALLBACK,
            "resource": self.resource,
        }
        return call(via or self.client, "ExchangeCode", code=code, **usual | fields).tokens

    def connect(self, **consent):
        return self.exchange(self.code(**consent))

    def refresh(self, tokens, via=None, **fields):
        usual = {
            "client": self.credentials,
            "refresh_token": tokens.refresh_token,
            "resource": self.resource,
        }
        return call(via or self.client, "ExchangeRefreshToken", **usual | fields).tokens

    def caller(self, tokens):
        return Caller(token=tokens.access_token, resource=self.resource)

    def approval(self, user="mina"):
        return approval(self.client, self.id, user)


def approval(client, app, user="mina"):
    apps = call(client, "ListConnectedApps", user=user, page_size=1000).apps
    return next((found for found in apps if found.app == app), None)
