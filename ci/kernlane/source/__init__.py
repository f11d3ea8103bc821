"""Which code was tested: its commit, its uncommitted changes and its untracked files."""
