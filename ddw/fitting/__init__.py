"""`ddw fit-model`: from a folder of subtomograms to checkpoints."""
