"""The built-in experiment: its settings, their points, and its `build`."""
