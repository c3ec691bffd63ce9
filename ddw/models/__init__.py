"""Each kind of model, and how it is applied to a volume. How it is fitted is in recipes/."""
