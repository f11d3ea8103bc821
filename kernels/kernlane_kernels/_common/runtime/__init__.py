"""How an operator is called: eagerly, from the record of an earlier call, or under `torch.compile`."""
