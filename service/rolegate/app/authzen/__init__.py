"""The OpenID AuthZEN Authorization API 1.0, from parsed JSON to encoded JSON."""
