"""The recipe of a fit, and the weights that it starts with."""

from dataclasses import dataclass

from ddw.checkpoints.checkpoint import Checkpoint, read_checkpoint
from ddw.errors import SettingsError
from ddw.recipes.base import Recipe
from ddw.recipes.registry import FROM_RANDOM_WEIGHTS, RECIPES, asked_recipe, recipe_named
from ddw.settings.stages import FitSettings
from ddw.subtomos.folder import SubtomoFolder


@dataclass(frozen=True)
class Origin:
    recipe: type[Recipe]
    checkpoint: Checkpoint | None  # None: the weights are random
    objection: str | None = None  # why the general model, which was wanted, does not suit


def origin_of(settings: FitSettings, folder: SubtomoFolder, named: Checkpoint | None) -> Origin:
    """`named` is the checkpoint that the options name."""
    if named and named.card.recipe == "general" and settings.init_from:
        named = named.to_adapt()
    name = named.card.recipe if named else asked_recipe(settings)
    if name and name not in RECIPES:
        raise SettingsError(
            f"That checkpoint holds a {name} model, which restores but "
            "cannot be fitted. Start a new fit without the checkpoint."
        )
    recipe = recipe_named(name)
    if not (objection := recipe.objection(settings, folder)):
        if recipe.first_weights and not named:
            return Origin(recipe, read_checkpoint(recipe.first_weights).to_adapt())
        return Origin(recipe, named)
    insisting = {
        "--recipe": settings.recipe == recipe.name,
        "--resume-from-checkpoint": settings.resume_from_checkpoint,
        "--init-from": named and (settings.width or settings.prior is False),
    }
    for option in filter(insisting.get, insisting):
        raise SettingsError(
            f"This fit cannot start from the general model: {objection}. Leave out {option}."
        )
    return Origin(FROM_RANDOM_WEIGHTS, None, objection)
