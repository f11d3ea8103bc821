"""Where a command runs: on the host, or in a container."""
