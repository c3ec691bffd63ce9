"""Training the general model, on tomograms that are simulated from specimen to reconstruction."""
