"""Finding a recipe by its name, or by the options."""

from ddw.models.model import ModelCard
from ddw.recipes.adapted import Adapted
from ddw.recipes.base import Recipe
from ddw.recipes.constants import Constants
from ddw.recipes.matched import Matched
from ddw.recipes.paper import Paper
from ddw.settings.stages import FitSettings, RecipeName

RECIPES: dict[str, type[Recipe]] = {"adapted": Adapted, "matched": Matched, "paper": Paper}
NAMES = tuple(RECIPES)
FROM_RANDOM_WEIGHTS = Matched  # takes over where the general model does not suit


def recipe_named(name: str | None) -> type[Recipe]:
    """None gives the default."""
    return RECIPES[name or NAMES[0]]


def asked_recipe(settings: FitSettings) -> RecipeName | None:
    return settings.recipe or ("paper" if settings.unet_params_dict else None)


def recipe_for(card: ModelCard, constants: Constants | None = None) -> Recipe:
    return recipe_named(card.recipe)(card, constants)
