"""The neural networks, as plain modules."""
