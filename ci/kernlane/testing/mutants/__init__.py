"""The test side of `kernlane mutate`: two pytest plugins, which the host adds with `-p`."""
