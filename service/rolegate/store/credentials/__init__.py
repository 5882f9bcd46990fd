"""API keys, connected apps and their tokens, in the database."""
