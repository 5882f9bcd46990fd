"""The code behind `rolegate gateway`. Only that command is public."""
