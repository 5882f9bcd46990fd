"""What several commands share: flags, output, and the way to a policy or a service."""
