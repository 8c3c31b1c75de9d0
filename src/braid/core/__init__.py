"""What every layer may use: the batch, draws, checks of values, and the machine's limits."""
