"""Answers admins' questions about a policy, such as explain, diff and who-can. It does no I/O."""
