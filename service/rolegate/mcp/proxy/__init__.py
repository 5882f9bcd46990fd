"""Relays MCP to guarded servers, for the gateway and the proxy. Only the commands are public.

A tool call passes through these modules:

1. `transport/` receives it, over HTTP or stdio, and gives it to `proxy.py`.
2. `naming.py` chooses the server, and rewrites the tool's name as the catalog spells it.
3. The guard (`rolegate.mcp.guard`) checks it against the policy.
4. `relay.py` takes it on. `protection.py` refuses paths to rolegate's own files, `pool.py` picks
   the caller's upstream, and `listing.py` compares the tool with the lock.
5. `upstream/` sends the call, while `relayed_call.py` passes on progress and input requests.
6. `upstream/repair.py` makes the result valid for the client's protocol revision.

A list goes through `relayed_list.py` instead, which asks `health.py` which servers to wait for.

"Downstream" is the MCP client. A "server" is what the settings name, and an "upstream" is one
process or session of it. "Modern" means protocol revision 2026-07-28, which has no sessions.
"""
