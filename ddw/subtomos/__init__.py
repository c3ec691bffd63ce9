"""A folder of subtomograms: its layout, its manifest, and who may change it."""
