"""What a fit stores: its plan, its state, its checkpoints and its version folders."""
