"""Serves the application over gRPC."""
