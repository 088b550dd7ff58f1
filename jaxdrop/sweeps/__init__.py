"""Many runs: planned, vectorised, spread over devices and checkpointed."""
