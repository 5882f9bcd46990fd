"""What earlier calls have left: counts towards limits, and calls that wait for a second person."""
