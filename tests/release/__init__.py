"""What each release offered and stored still works."""
