"""The causal convolution's arguments and filter, for every family that convolves."""
