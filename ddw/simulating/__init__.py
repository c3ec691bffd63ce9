"""`ddw simulate` and `ddw make-halves`: halves from a phantom or a tilt series."""
