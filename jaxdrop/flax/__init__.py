"""Flax modules as models. Nothing outside this package knows Flax's insides."""
