"""Models as records of pure functions."""
