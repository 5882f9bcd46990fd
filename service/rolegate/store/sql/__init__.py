"""The database, and the rules and history that are kept in it."""
