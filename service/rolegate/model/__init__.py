"""Values that every layer shares: names, the catalog, rules, requests and decisions."""
