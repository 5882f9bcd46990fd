"""Compiles rules into a policy, and decides requests by it. It does no I/O."""
