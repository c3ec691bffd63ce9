"""A folder of cubes: its layout, its manifest, and who may change it."""
