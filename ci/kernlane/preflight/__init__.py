"""Whether this machine is fit for a run, and which of its GPUs are free."""
