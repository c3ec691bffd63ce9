"""The numbers that decide an adapted or a matched fit. Each checkpoint holds those of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """A pair is the value at real dose and that for clean data, unless its comment differs."""

    # Examples from the halves
    added_noise: float = 0.6  # times their half difference
    # With few rotated examples, a long fit learns the noise of the upright ones by heart.
    rotated_shares: tuple[float, float] = (0.6, 0.95)
    interpolated_share: float = 0.75  # of the rotations of clean data; others only permute axes
    trusted_angstrom: float = 100.0  # an adapted fit learns no finer detail from the halves

    # The loss
    rotated_wedge_weight: float = 4.0
    signal_shares: tuple[float, float] = (0.18, 0.35)  # in the halves' mean
    # Of the mean power. The faintest shells of clean data hold only artefacts.
    emphasis_floors: tuple[float, float] = (0.1, 2.0)

    # Muon, for the kernels. The plan holds Adam's arguments, for the biases.
    kernel_rate: float = 0.04
    weight_decay: float = 0.01
    momentum: float = 0.8
    warm_up_steps: int = 15
    gradient_length: float = 0.01
