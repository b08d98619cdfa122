"""Look: read a machine into records."""
