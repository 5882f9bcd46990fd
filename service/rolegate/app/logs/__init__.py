"""The decision log, which both doors keep, and the writer that the service's own log shares."""
