"""The service's process: its gRPC and HTTP transports, tokens, TLS, telemetry and workers."""
