"""Convolutions that keep clear of torch's slow path on the CPU.

torch passes over oneDNN for a lone small volume in float32, which is what a fit on the CPU has.
The same sums are then 2 to 3 times slower. With channels last, a volume is a batch of its two
halves in Z without any copy.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight, conv3d_weight

_TOO_SMALL_FOR_ONEDNN = 20480  # channels × z × y


class Convolution(nn.Conv3d):
    """3³, keeping the size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cpu and torch.is_autocast_enabled("cpu") and min(features.shape[2:]) <= 2:
            with torch.autocast("cpu", enabled=False):  # torch 2.13 gets this gradient wrong
                return super().forward(features.float()).to(features.dtype)
        if _is_slow(features) and features.shape[2] % 2 == 0:
            return _ThroughOneDnn.apply(features, self.weight, self.bias)
        return super().forward(features)


class CellConvolution(nn.Conv3d):
    """Each cell of `edge`³ voxels becomes one voxel."""

    def __init__(self, inputs: int, outputs: int, edge: int) -> None:
        super().__init__(inputs, outputs, edge, stride=edge)

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cpu and self.stride[0] == 1:
            mixed = functional.linear(features.movedim(1, -1), self.weight.flatten(1), self.bias)
            return mixed.movedim(-1, 1)
        if _is_slow(features) and features.shape[2] % (2 * self.stride[0]) == 0:
            return _regrouped(super().forward(_regrouped(features, 2)), 1)
        return super().forward(features)


class _ThroughOneDnn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(features, kernel)
        return _convolved(features, kernel, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        features, kernel = context.saved_tensors
        gradient = _regrouped(gradients[0], 1)
        of_features = None
        if context.needs_input_grad[0]:
            of_features = _convolved(gradient, kernel.flip(2, 3, 4).transpose(0, 1), None)
        of_bias = gradient.movedim(1, -1).flatten(0, 2).sum(0).sum(0)
        return of_features, _kernel_gradient(features, gradient), of_bias


def _convolved(features: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mkldnn_convolution(features, kernel, bias, (1,) * 3, (1,) * 3, (1,) * 3, 1)


def _kernel_gradient(features: Tensor, gradient: Tensor) -> Tensor:
    """That of the two halves, and of the taps that reach across the cut between them."""
    channels, cut = (gradient.shape[1], features.shape[1]), features.shape[2] // 2
    total = conv3d_weight(
        _regrouped(features, 2), (*channels, 3, 3, 3), _regrouped(gradient, 2), padding=1
    )
    for tap, source, place in ((0, cut - 1, cut), (2, cut, cut - 1)):
        total[:, :, tap] += conv2d_weight(
            features[:, :, source], (*channels, 3, 3), gradient[:, :, place], padding=1
        )
    return total


def _regrouped(features: Tensor, batch: int) -> Tensor:
    """The same XY planes in the same order, as a batch of this size with channels last."""
    _, channels, _, y, x = features.shape
    return features.movedim(1, -1).contiguous().view(batch, -1, y, x, channels).movedim(-1, 1)


def _is_slow(features: Tensor) -> bool:
    batch, channels, z, y, _ = features.shape
    plain = features.is_cpu and features.dtype == torch.float32
    plain &= torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    return plain and batch == 1 and channels * z * y <= _TOO_SMALL_FOR_ONEDNN
