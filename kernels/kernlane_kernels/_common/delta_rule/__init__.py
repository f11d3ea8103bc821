"""The delta rule's inputs, states, gate and norm, for every family that runs it."""
