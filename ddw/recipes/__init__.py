"""Recipes: each owns its network, defaults, scaling, input, loss and tiling.

A new recipe is a module here that sets `RECIPE`, and its name in `settings.stages.RecipeName`.
"""
