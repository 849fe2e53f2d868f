"""What the optimizers cost on many ranks: bytes, memory and the host's time."""
