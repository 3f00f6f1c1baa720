"""The config keys, and reading and validating what the user sets."""
