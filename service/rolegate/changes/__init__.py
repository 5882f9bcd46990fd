"""Changes to the rules: a value for each kind, and the one function that makes them all.

Nothing here does I/O. The rules are read and written through the `Transaction` in `base.py`.
"""
