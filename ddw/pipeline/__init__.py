"""`ddw run`: the stages in turn, on one set of ranks. Each skips what it has done before."""
