"""The longer reports that commands print."""
