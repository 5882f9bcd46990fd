"""Calls a server's AuthZEN endpoints."""

import httpx2

HTTP = ("--http", "127.0.0.1:0")
SUPPORT = {"from": "support@acme.example"}


def http_address(server):
    return server.events("serving http")[-1]["address"]


def user(id, **properties):
    return {"type": "user", "id": id} | ({"properties": properties} if properties else {})


def tool_call(subject, tool="sendEmail", arguments=SUPPORT):
    return {
        "subject": user(subject) if isinstance(subject, str) else subject,
        "action": {"name": "tools/call", "properties": {"arguments": arguments}},
        "resource": {"type": "tool", "id": tool},
    }


def code_of(answer):
    """The refusal's code, "allowed" or "error"."""
    assert isinstance(answer["decision"], bool)
    return "allowed" if answer["decision"] else answer["context"].get("code", "error")


class Pdp(httpx2.Client):
    """One workspace's decision point."""

    def __init__(self, server, workspace="acme", scheme="http", **settings):
        self.origin = f"{scheme}://{http_address(server)}"
        base_url = f"{self.origin}/{workspace}/access/v1/"
        settings.setdefault("verify", scheme == "https")  # loading the certificates is slow
        super().__init__(base_url=base_url, trust_env=False, timeout=20, **settings)

    def ask(self, endpoint, body):
        response = self.post(endpoint, json=body)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"] == "application/json"
        return response.json()

    def verdict(self, body):
        return code_of(self.ask("evaluation", body))

    def found(self, what, body):
        return [r.get("id") or r["name"] for r in self.ask(f"search/{what}", body)["results"]]

    def refuses(self, endpoint, body):
        """The status and the message of an error, which is never a decision."""
        response = self.post(endpoint, **{"content" if isinstance(body, bytes) else "json": body})
        (error,) = response.json().values()
        assert error["status"] == response.status_code
        return response.status_code, error["message"]
