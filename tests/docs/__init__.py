"""The manual stays true to the repository."""
