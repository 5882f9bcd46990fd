"""The HTTP door, which speaks AuthZEN. It needs the `http` extra."""
