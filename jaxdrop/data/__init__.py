"""Data sets: the record, and the ways to fill it."""
