"""Generated from proto/rolegate/v1 by `make proto`."""
