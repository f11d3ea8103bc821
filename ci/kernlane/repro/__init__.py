"""Run a recorded test again: `repro` and `bisect`."""
