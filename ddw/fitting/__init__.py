"""`ddw fit-model`: from a folder of cubes to checkpoints."""
