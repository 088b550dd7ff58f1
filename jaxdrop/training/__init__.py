"""One run, as pure functions."""
