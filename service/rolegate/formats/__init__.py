"""Reads CSV and TOML text into rules and a catalog, and says where each problem is."""
