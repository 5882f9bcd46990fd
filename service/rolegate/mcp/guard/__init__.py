"""Filters an MCP server's lists and checks its calls.

`protect.py` installs the guard, and a tool call then passes through these modules:

1. `middleware.py` receives the request and dispatches it by method.
2. `requesters.py` works out who is calling, and in which workspace.
3. `call.py` asks the service, and `drift.py` compares the tool's schema with the catalog. For a
   tool with a limit or an approval, the check that uses them up comes after that comparison.
4. `confirmation.py` asks the person, if the catalog requires it.
5. The handler runs. `nested.py` checks any call that it makes to its own server.
"""
