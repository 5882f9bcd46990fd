"""Reads and writes the text of policy files and logs, and reports each problem with its line."""
