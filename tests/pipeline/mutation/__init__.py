"""`kernlane mutate`."""
