"""The proxy's MCP server transports. Each one turns a client's messages into calls of `handle`.

`endpoint.py` speaks Streamable HTTP, and `stdio.py` speaks stdio. Both build on `session.py`.
`web.py` routes to the endpoint and serves it.

The SDK's transports are not used, because their tasks and streams cost several times as much as a
checked call, and they limit nothing for each person. Only its passive objects are.
"""
