"""The `jaxdrop` command."""
