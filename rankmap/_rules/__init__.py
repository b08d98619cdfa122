"""Decide: pure functions of records, with no I/O."""
