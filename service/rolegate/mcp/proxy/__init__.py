"""The code behind `rolegate proxy` and `rolegate scan`. Only those commands are public.

`serving.py` assembles the proxy. A tool call then passes through these modules:

1. `stdio.py` or `web.py` receives it. Over HTTP, `auth.py` verifies the bearer token.
2. The guard (`rolegate.mcp.guard`) checks it against the policy.
3. `relay.py` handles it, and `protection.py` refuses paths to rolegate's own files.
4. `pool.py` picks the caller's `CallerSession`, which holds an upstream.
5. `upstream/` sends the call, while `relay.py` passes on progress and input requests.
6. `upstream/repair.py` makes the result valid for the client's protocol revision.

"Downstream" is the MCP client, and "upstream" is the server behind the proxy. "Modern" means
protocol revision 2026-07-28, which has no sessions.
"""
