"""The decision log, in a file or in the database. The service log uses `line_writer` too."""
