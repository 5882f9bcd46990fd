"""What `rolegate proxy` and `rolegate scan` run on. The commands are the public interface."""
