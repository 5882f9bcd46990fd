"""The middleware that `protect` installs. It is private; `rolegate.mcp` has the public names."""
