"""A policy that is kept as a folder of files."""
