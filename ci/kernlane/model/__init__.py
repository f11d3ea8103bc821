"""Frozen records of a run, and pure functions over them."""
