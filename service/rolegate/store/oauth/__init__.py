"""OAuth clients, authorizations and grants, in the database."""
