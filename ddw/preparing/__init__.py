"""`ddw prepare-data`: from pairs of halves to a folder of subtomograms."""
