"""Recipes: how each kind of model is fitted, with its defaults, its examples and its loss."""
