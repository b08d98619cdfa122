"""When a job runs out: `watch`, the log that survives a kill, and reading that log."""
