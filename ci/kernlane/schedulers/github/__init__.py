"""What the workflows in .github/workflows need: their jobs, their log, and their report."""
