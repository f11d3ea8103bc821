"""What the user asked for: the targets, the project's settings and the command's options."""
