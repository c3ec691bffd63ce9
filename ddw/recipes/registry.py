"""Finding a recipe by its name, or by the options."""

from importlib import import_module
from typing import get_args

from ddw.recipes.base import Recipe
from ddw.recipes.model import Model, ModelCard
from ddw.settings.stages import FitSettings, RecipeName

NAMES: tuple[RecipeName, ...] = get_args(RecipeName)


def recipe_named(name: RecipeName | None) -> type[Recipe]:
    """None gives the default."""
    recipe: type[Recipe] = import_module(f"ddw.recipes.{name or NAMES[0]}").RECIPE
    return recipe


def asked_recipe(settings: FitSettings) -> RecipeName | None:
    implied = (name for name in NAMES if recipe_named(name).is_implied_by(settings))
    return settings.recipe or next(implied, None)


def recipe_for(card: ModelCard) -> Recipe:
    return recipe_named(card.recipe)(card)


def new_model(card: ModelCard) -> Model:
    return Model(card, recipe_for(card).network())
