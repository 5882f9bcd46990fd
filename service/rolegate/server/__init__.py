"""The gRPC services, caller authentication, logs and metrics."""
