"""The proxy's MCP client, for the server behind it.

An `Upstream` (`reconnect.py`) keeps one `Connection` open, over a transport (`command.py` or
`url.py`). Each request on it gets a `MessageQueue`, which ends with the result.

The SDK's client is not used, because it buffers without limit, rejects a whole list for one invalid
entry, and does not say which request a message belongs to.
"""
