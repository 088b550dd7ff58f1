"""The run folder: its format, and reading it back."""
