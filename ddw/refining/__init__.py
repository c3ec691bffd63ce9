"""`ddw refine-tomogram`: from pairs of halves and a checkpoint to restored tomograms."""
