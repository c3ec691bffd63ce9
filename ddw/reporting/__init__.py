"""`ddw report`: how far a project's restored tomograms can be trusted."""
