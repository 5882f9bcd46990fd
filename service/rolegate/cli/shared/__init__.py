"""What several commands share: flags, output, and loading a policy or calling a service."""
