"""AdminService, with a class for each group of its RPCs."""
