"""Replaying a function as a CUDA graph: one call from the host, in place of hundreds."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ddw.events import note

Work = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_PLAIN_CALLS = 2  # in which the libraries choose their kernels, and caches fill
_TOLERANCE = 0.05  # of each answer's norm; 16-bit sums depend on their order


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]

    @classmethod
    def of(cls, work: Work, examples: Sequence[Tensor]) -> Self:
        inputs = [one.clone() for one in examples]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # a failed capture does not restore the stream
            work(inputs)
            gc.disable()  # to free an older graph's memory would spoil the capture
            try:
                # Other threads go on uploading subtomograms.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    return cls(graph, inputs, work(inputs))
            finally:
                gc.enable()

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        torch._foreach_copy_(self.inputs, list(inputs))
        self.graph.replay()
        return self.outputs


class Replayed:
    """`work` must change nothing, and whatever else it reads must keep its place in memory.

    Only the first shapes that recur are captured. The graph is used once it has given the plain
    answer to later inputs. Its answers hold until the next call.
    """

    def __init__(self, work: Work) -> None:
        self._work, self._calls = work, Counter[object]()
        self._shapes: object = None
        self._graph: _Graph | None = None
        self._trusted = False

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = tuple(one.shape for one in inputs)
        graph = self._graph if shapes == self._shapes else None
        if graph and self._trusted:
            return graph(inputs)
        answers = self._work(inputs)
        self._calls[shapes] += 1
        try:
            if graph:
                _require_same(graph(inputs), answers)
                self._trusted = True
            elif self._shapes is None and self._calls[shapes] >= _PLAIN_CALLS:
                self._shapes = shapes
                self._graph = _Graph.of(self._work, inputs)
        except RuntimeError as error:
            self._graph, reason = None, str(error).partition("\n")[0]
            note(f"A CUDA graph failed, so the fit goes on more slowly without it: {reason}")
        return answers


def _require_same(replayed: Sequence[Tensor], plain: Sequence[Tensor]) -> None:
    pairs = zip(replayed, plain, strict=True)
    if not torch.stack([(a - b).norm() <= _TOLERANCE * b.norm() for a, b in pairs]).all():
        raise RuntimeError("its answer differs from the plain one")
