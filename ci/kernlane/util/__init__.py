"""Plumbing that knows nothing of tests or GPUs."""
