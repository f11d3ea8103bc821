"""Results as they are stored and read back, and the check that they cover the plan."""
