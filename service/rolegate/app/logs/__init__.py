"""The decision log, in a file or the database, and the writer that the service's own log shares."""
