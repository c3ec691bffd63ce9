"""From the settings, the subtomograms and the device to a plan.

Each choice is the option's value if it is given, or else that of the checkpoint being resumed, or
else the recipe's default.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from ddw.checkpoints.checkpoint import Checkpoint
from ddw.checkpoints.plan import MAX_MEASURED_SUBTOMOS, Plan, Task
from ddw.distributed.world import World
from ddw.errors import SettingsError
from ddw.events import warn
from ddw.fitting.origin import Origin, origin_of
from ddw.fitting.schedule import subtomos_per_update
from ddw.fitting.timing import step_seconds
from ddw.inference.adapting import has_other_contrast
from ddw.inference.blocks import Blocks
from ddw.models.model import ModelCard
from ddw.models.registry import MODELS, new_model
from ddw.physics.resampling import resampling_factor
from ddw.physics.wedge import Wedge, typical_wedge
from ddw.recipes.base import Arguments, Recipe
from ddw.recipes.registry import asked_recipe
from ddw.settings.groups import check_per_pair
from ddw.settings.stages import FitSettings
from ddw.subtomos.folder import SubtomoFolder
from ddw.tomograms.acquisition import contradicts, stated_wedge, warn_if_contradicted

_LEAST_VALIDATED, _VALIDATED_SHARE = 8, 0.01  # subtomograms, and their share of the fit's samples
_LEAST_FILLED = 16
_CONTRAST_SUBTOMOS = 6
_VALIDATING_OVER_STEPS = 0.05  # with the checkpoints


def wedges_of(folder: SubtomoFolder, settings: FitSettings) -> list[Wedge]:
    """Each tomogram's wedge: as the options state it, or else as prepare-data recorded it."""
    origins = folder.manifest.tomograms if folder.manifest else [None]
    try:
        check_per_pair(settings, len(origins))
    except ValueError as error:
        raise SettingsError(f"{error}.") from None
    wedges = []
    for index, origin in enumerate(origins):
        name = origin.files[0] if origin else str(folder.root)
        measured, recorded = (origin.measured_wedge, origin.wedge) if origin else (None, None)
        stated = stated_wedge(settings, index, name, measured, settings.staging_dir)
        if stated and recorded and not stated.tilts and stated.limits == recorded.limits:
            stated = recorded  # with its gaps, which a range cannot state
        elif stated and stated != recorded:
            warn_if_contradicted(stated, measured, name)
        if (wedge := stated or recorded) is None:
            raise SettingsError(
                f"The missing wedge of {name} is not known. Give --mw-angle, --tilt-range or "
                "--tilt-files."
            )
        wedges.append(wedge)
    return wedges


@dataclass(frozen=True)
class Planner:
    settings: FitSettings
    folder: SubtomoFolder
    wedges: Sequence[Wedge]
    world: World
    start: Checkpoint | None  # that the options name

    def plan(self) -> Plan:
        settings, earlier, manifest = self.settings, self._earlier, self.folder.manifest
        origins = manifest.tomograms if manifest else []
        self._require_compatible()
        optics = [set(origin.ctf.unusual_optics.items()) for origin in origins if origin.ctf]
        typical = typical_wedge(self.wedges)
        card = ModelCard(
            recipe=self._recipe.name,
            network=self._network(),
            subtomo_size=self._box,
            wedge=None if any(contradicts(typical, one) for one in self.wedges) else typical,
            voxel_size=self._seen.voxel_size(),
            standardized=bool(manifest and manifest.standardized),
            ctf_corrected=bool(optics),
            optics=dict(sorted(set.intersection(*optics))) if optics else {},
            prior=self._prior(),
            inverted=self._inverted,
        )
        seed = earlier.seed if earlier else settings.seed
        return Plan(
            card=card,
            seed=secrets.randbits(32) if seed is None else seed,
            batch_size=settings.batch_size,
            global_batch=self._global_batch,
            max_steps=self._length[0],
            time_limit=self._length[1],
            every=self._cadences(),
            adam=self._adam(),
            constants=earlier.constants if earlier else self._recipe.default_constants,
            had_a_start=earlier.had_a_start if earlier else bool(settings.init_from),
            validated_subtomos=self._validated_subtomos(),
            filled_subtomos=self._filled_subtomos(),
        )

    @cached_property
    def origin(self) -> Origin:
        return origin_of(self.settings, self.folder, self.start)

    @property
    def _recipe(self) -> type[Recipe]:
        return self.origin.recipe

    @property
    def _first(self) -> Checkpoint | None:
        return self.origin.checkpoint

    @cached_property
    def _seen(self) -> SubtomoFolder:
        return self._recipe.resampled(self.folder)

    @cached_property
    def _earlier(self) -> Plan | None:
        if self.start and self.start.fit and self.settings.resume_from_checkpoint:
            return self.start.fit.plan
        return None

    @cached_property
    def _asked_network(self) -> Arguments:
        return self._recipe.asked_network(self.settings)

    def _network(self) -> Arguments:
        if self._first:
            return self._first.card.network
        if self._asked_network:
            return self._asked_network
        # A recipe with a fixed network need not time its steps.
        timed = self._recipe.epochs_between_tasks is None
        return self._recipe.default_network(self._samples * self._box**3 if timed else 0)

    def _prior(self) -> bool:
        """Weights that have seen a prior are never passed off as free of one."""
        prior = bool(self._first and self._first.card.prior)
        if prior and self.settings.prior is False:
            raise SettingsError(
                "That checkpoint was fitted with a prior. Leave out --no-prior, or start afresh."
            )
        if self.settings.prior and not prior:
            warn("--prior has no effect: this fit does not start from the general model.")
        return prior

    @cached_property
    def _inverted(self) -> bool:
        """Weights from data of the other contrast go on as they were: they are shown negatives."""
        start, folder = self._first, self.folder
        if MODELS[self._recipe.name].whitens:  # it finds the contrast of each tomogram
            return False
        if not (start and self.settings.init_from) or start.card.is_deepdewedges:
            return bool(start and start.card.inverted)
        some = folder.subtomos("fitting", _CONTRAST_SUBTOMOS)
        pairs = (torch.stack([folder.read(subtomo, half) for half in (0, 1)]) for subtomo in some)
        halves = [(pair - pair.mean()) / pair.std() for pair in pairs]
        blocks = Blocks(halves, self.wedges[0], voxel_size=folder.voxel_size())
        model = start.model().placed(self.world.device, self.settings.precision).eval()
        return start.card.inverted != has_other_contrast(model, blocks)

    @property
    def _is_warm(self) -> bool:
        """Weights from another voxel size have learned other shapes, and need a whole fit."""
        if not (self._first and self.settings.init_from):
            return False
        return resampling_factor(self.folder.voxel_size(), self._first.model().voxel_sizes) == 1

    def _require_compatible(self) -> None:
        settings, name = self.settings, self._recipe.name
        source = settings.init_from or settings.resume_from_checkpoint
        if settings.recipe not in (None, name):
            raise SettingsError(f"{source} is of the {name} recipe. Leave out --recipe.")
        if self._first and not (
            asked_recipe(settings) in (None, name)
            and self._asked_network.items() <= self._first.card.network.items()
        ):
            raise SettingsError(
                f"{source} holds the {name} network {self._first.card.network}. "
                f"Leave out {'--width' if settings.width else '--unet-params-dict'}."
            )

    @cached_property
    def _box(self) -> int:
        folder, recipe, asked = self.folder, self._recipe, self.settings.subtomo_size
        stride = recipe.stride(self._first.card.network if self._first else self._asked_network)
        default = self._earlier and self._earlier.card.subtomo_size
        default = default or recipe.default_box(self._seen, self.world.device.type)
        box = asked or max(default // stride, 1) * stride
        if box > (edge := (folder if asked else self._seen).edge):
            raise SettingsError(
                f"The network needs subtomograms of {box}, but those in {folder.root} have an edge "
                f"of {edge}{' once resampled' * (edge != folder.edge)}. "
                "Lower --subtomo-size, or prepare larger subtomograms."
            )
        if box % stride:
            raise SettingsError(
                f"--subtomo-size is {box}, but this network needs a multiple of {stride}, "
                f"such as {max(box // stride, 1) * stride}."
            )
        shrunk = min(self._seen.edge / folder.edge, 1) if asked else 1
        return max(int(box * shrunk) // stride * stride, min(box, recipe.smallest_good_box))

    @cached_property
    def _global_batch(self) -> int:
        if self._earlier and self.settings.batch_size in (None, self._earlier.batch_size):
            return self._earlier.global_batch
        default = self._recipe.default_batch(self._box, self.world.device.type)
        return (self.settings.batch_size or default) * self.world.size

    @cached_property
    def _length(self) -> tuple[int | None, float | None]:
        """In steps, and in seconds."""
        settings, world = self.settings, self.world
        epoch = math.ceil(self.folder.counts["fitting"] / self._global_batch)
        if settings.num_epochs or settings.time_limit:
            return settings.num_epochs and settings.num_epochs * epoch, settings.time_limit
        if self._earlier:
            return self._earlier.max_steps, self._earlier.time_limit
        warm = self._is_warm
        return max(self._recipe.default_steps(epoch, world.size, world.device.type, warm), 1), None

    def _cadences(self) -> dict[Task, int | None]:
        given: dict[Task, int | None] = {
            "validation": self.settings.check_val_every_n_epochs,
            "update": self.settings.update_subtomo_missing_wedges_every_n_epochs,
            "checkpoint": self.settings.save_model_every_n_epochs,
        }
        default = dict.fromkeys(given, self._recipe.epochs_between_tasks)
        default = self._earlier.every if self._earlier else default
        return {task: epochs or default[task] for task, epochs in given.items()}

    def _adam(self) -> Arguments:
        settings, start = self.settings, self.start
        ours = {"capturable", "differentiable", "foreach"}
        params = settings.adam_params_dict
        given = params.model_dump(exclude_none=True, exclude=ours) if params else {}
        if self._earlier:
            return self._earlier.adam | given
        saved = start.optimizers if start and settings.resume_from_checkpoint else []
        return self._recipe.adam(
            settings, given, saved[0]["param_groups"][0]["lr"] if saved else None
        )

    def _validated_subtomos(self) -> int:
        """Few for a short fit, which would otherwise spend its time on validation."""
        if self._earlier:
            return self._earlier.validated_subtomos
        if self._recipe.epochs_between_tasks or self.folder.counts["val"] <= _LEAST_VALIDATED:
            return MAX_MEASURED_SUBTOMOS
        affordable = max(int(_VALIDATED_SHARE * self._samples), _LEAST_VALIDATED)
        return min(affordable, MAX_MEASURED_SUBTOMOS)

    def _filled_subtomos(self) -> int | None:
        """Some, if filling them all would leave the fit with few updates."""
        if self._cadences()["update"]:
            return None
        affordable = subtomos_per_update(
            self._samples, (self._seen.edge / self._box) ** 3, self._recipe.update_share
        )
        validated = min(self.folder.counts["val"], self._validated_subtomos())
        count = max(affordable - validated, _LEAST_FILLED, self._global_batch)
        return count if count < self.folder.counts["fitting"] else None

    @cached_property
    def _samples(self) -> float:
        """How many subtomograms the recipe's base network would be fitted on within the budget."""
        steps, seconds = self._length
        affordable = min(steps or math.inf, seconds / self._step_seconds() if seconds else math.inf)
        return affordable * min(self._global_batch, self.folder.counts["fitting"])

    def _step_seconds(self) -> float:
        base = self._recipe.default_network(0)
        card = ModelCard(recipe=self._recipe.name, network=base, subtomo_size=self._box)
        model = new_model(card).placed(self.world.device, self.settings.precision)
        batch = self._global_batch // self.world.size or 1
        step = step_seconds(model, self._seen.edge, self.wedges[0], batch)
        return step * (1 + self._recipe.update_share + _VALIDATING_OVER_STEPS)
