"""The HTTP transport, which speaks AuthZEN. It needs the `http` extra."""
