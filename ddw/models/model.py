"""A network, with what is known of the data that it was fitted on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from ddw.errors import DdwError, SettingsError
from ddw.networks.streams import Handover, Rows
from ddw.physics.scale import Scale
from ddw.physics.signal import Signal
from ddw.physics.wedge import Wedge
from ddw.physics.whitening import Whitening
from ddw.settings.stages import Refining
from ddw.storage.versioned import Stored
from ddw.tomograms.tomogram import Statistics
from ddw.volumes.tiling import Halos, Tiling


class ModelCard(Stored):
    """A checkpoint of DeepDeWedge's gives only the first two."""

    recipe: Literal["adapted", "general", "matched", "paper", "tuned"]
    network: dict[str, Any]
    subtomo_size: int | None = None
    wedge: Wedge | None = None  # the typical one, if all the fitted tomograms had about the same
    voxel_size: float = 0.0
    standardized: bool = False
    ctf_corrected: bool = False
    optics: dict[str, bool | float] = {}  # the `unusual_optics` that all fitted tomograms had
    prior: bool = False  # whether it was also fitted on simulated specimens
    inverted: bool = False  # whether the network is shown the negative of its data

    @property
    def is_deepdewedges(self) -> bool:
        return self.recipe == "paper" and self.subtomo_size is None

    @property
    def method(self) -> str:
        if self.recipe == "general":
            return "the general model, with no fit"
        if self.recipe == "adapted":
            return "recipe adapted, from the general model"
        return f"recipe {self.recipe}, {'with a' if self.prior else 'no'} simulated prior"


class Model(nn.Module):
    """Maps standardized volumes to standardized volumes, in float32 whatever `dtype` is.

    `scale` standardizes the fitted data. `unet` has a `stride` and its `floats_per_voxel`.
    A subclass says how a tomogram is shown to its network.
    """

    network_class: ClassVar[Callable[..., nn.Module]]  # it takes the card's `network`
    erases_beads: ClassVar[bool] = True
    # True: the network takes a stream of planes, with the mean past the volume's ends, since noise
    # beside its own mirror image looks like molecules. False: it takes tiles, reflected there.
    streams: ClassVar[bool] = False
    needs_wedge: ClassVar[bool] = False  # to restore a tomogram
    whitens: ClassVar[bool] = False  # then it restores only `with_whitening`

    # For the report
    techniques: ClassVar[tuple[str, ...]] = ()  # that its methods paragraph cites
    # The noise that a test adds to the halves' mean, as a share of their half difference.
    test_mix: ClassVar[float] = 0.25
    tested_voxels: ClassVar[int] = 2**22  # that it can afford on a CPU

    def __init__(self, card: ModelCard) -> None:
        super().__init__()
        self.card, self.scale = card, Scale()
        self.unet: Any = type(self).network_class(**card.network)
        self.dtype = torch.float32
        self.calibration: list[list[float]] = []  # what its fit measured of each tomogram

    @property
    def voxel_sizes(self) -> tuple[float, float]:
        """The least and the most that it suits, in Å; 0 if they are not known."""
        return self.card.voxel_size, self.card.voxel_size

    def fitted_signals(self) -> list[Signal]:
        """Of the tomograms that it was fitted on, if it knows them and depends on them."""
        return []

    def with_whitening(self, whitening: Whitening) -> Self:
        """The model for one tomogram, if it `whitens`. It shares this one's network."""
        return self

    def before_fit(self) -> Self | None:
        """With the pretrained weights that it began with, if it keeps them."""
        return None

    @property
    def is_as_before_fit(self) -> bool:
        return False

    def placed(self, device: torch.device, precision: str) -> "Model":
        self.dtype = compute_dtype(device, precision)
        if device.type == "cuda":
            # TF32 would make results depend on the tile size in the third digit.
            torch.backends.cudnn.allow_tf32 = self.dtype != torch.float32
            nn.utils.convert_conv3d_weight_memory_format(self, torch.channels_last_3d)
        return self.to(device)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def network_arguments(self) -> tuple[Any, ...]:
        """What the network takes besides the voxels."""
        return ()

    def forward(self, volumes: Tensor) -> Tensor:
        return -self._network(-volumes) if self.card.inverted else self._network(volumes)

    def _network(self, volumes: Tensor) -> Tensor:
        network: Callable[[], Tensor] = partial(self.unet, volumes, *self.network_arguments)
        if self.dtype == torch.float32:
            return network()
        with torch.autocast(volumes.device.type, self.dtype):
            output = network()
        if self.dtype == torch.float16 and not output.isfinite().all():  # it ends at 65,504
            del output
            return network()
        return output

    def streamed(
        self, planes: Rows, shape: tuple[int, int], first: int, handover: Handover = iter
    ) -> Rows:
        """`forward` on a stream of (z, x) planes of this shape, from row `first` on."""
        signed = partial(map, torch.neg) if self.card.inverted else iter
        arguments = shape, first, self.dtype, handover, *self.network_arguments
        return signed(self.unet.streamed(signed(planes), *arguments))

    def on_any_size(self, volumes: Tensor) -> Tensor:
        """Pads the far ends with the mean, up to a size that the network takes."""
        _, z, y, x = volumes.shape
        padding = [side for length in (x, y, z) for side in (0, -length % self.unet.stride)]
        return self(nn.functional.pad(volumes, padding))[:, :z, :y, :x]

    def scales(self, statistics: Statistics) -> list[Scale]:
        """What standardizes each half of a tomogram."""
        deviation = Scale.pooled(statistics.bulk_scales).deviation
        return [Scale(scale.mean, deviation) for scale in statistics.bulk_scales]

    def shown(self, halves: Tensor, wedge: Wedge | None) -> Tensor:
        """What the network is shown of standardized (halves, z, y, x); its answers are averaged.

        It treats each XZ plane by itself.
        """
        return halves.mean(0, keepdim=True)

    def shown_count(self, halves: int) -> int:
        return len(self.shown(torch.zeros(halves, 2, 1, 2), None))

    def answer(self, tiles: Tensor) -> Tensor:
        output: Tensor = self(tiles)
        return output

    def tiling(self, options: Refining) -> Tiling:
        return Halos(self.unet.reach, self.unet.stride, self.streams)

    def test_edge(self, wanted: int) -> int:
        """The edge of the blocks on which a report tests the model."""
        return wanted


def compute_dtype(device: torch.device, precision: str) -> torch.dtype:
    """`auto` is a 16-bit format only where the hardware has it, since emulation is slow."""
    if precision == "float16" and device.type == "cpu":
        raise SettingsError("--precision float16 is for GPUs. On the CPU, use auto or bfloat16.")
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    # Every processor with AMX has avx512_bf16 too.
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def out_of_memory(error: BaseException) -> bool:
    """cuDNN and cuFFT have their own words for a workspace that does not fit.

    cuDNN's can also mean an unsupported GPU, but that is refused at the start.
    """
    words = ["can't allocate memory", "out of memory", "ALLOC_FAILED"]
    words += ["unable to find an engine", "CUFFT_INTERNAL_ERROR"]
    refused = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return refused or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def memory_advice(device: torch.device, fix: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise DdwError(f"{device} ran out of memory. {fix}.") from error
        raise
