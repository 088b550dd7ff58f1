"""Finished runs as models for new, raw examples."""
