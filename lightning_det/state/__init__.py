"""The pieces of state that a checkpoint holds beside the weights. Each is a `Stateful`."""
