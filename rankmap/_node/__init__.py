"""One node, live or recorded: its host, its topology, and the files that describe it."""
