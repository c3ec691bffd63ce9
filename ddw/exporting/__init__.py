"""The export stage: restored tomograms in the layouts of other programs."""
