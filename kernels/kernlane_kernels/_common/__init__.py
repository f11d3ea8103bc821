"""What families share. A family imports from here, and never from another family."""
