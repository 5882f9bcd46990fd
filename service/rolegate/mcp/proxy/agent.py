"""How the proxy introduces itself, to an upstream or an issuer."""

from importlib.metadata import version

CLIENT_INFO = {"name": "rolegate", "version": version("rolegate")}
USER_AGENT = "{name}/{version}".format_map(CLIENT_INFO)
