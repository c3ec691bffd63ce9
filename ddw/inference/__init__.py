"""Using a fitted model: restoring whole tomograms, and testing it against hidden data."""
