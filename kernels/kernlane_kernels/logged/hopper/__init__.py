"""The logged step on Hopper, for bf16 heads of 128, written in Gluon."""
