"""What the host and the test processes agree on."""
