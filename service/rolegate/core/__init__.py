"""Names, the catalog, rules, Casbin snapshots, decisions and refusals. No I/O."""
