"""Where rules, credentials and history are kept: a folder of files, and SQL."""
