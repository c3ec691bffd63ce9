import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d

from ddw.volumes.slicing import Detail, Slicer
from ddw.volumes.volume import cut, read_together


@pytest.mark.parametrize("seed", range(20))
def test_slices_do_not_depend_on_how_the_volume_is_cut(seed):
    rng = np.random.default_rng(seed)
    volume = torch.from_numpy(rng.random(rng.integers(1, 30, 3), np.float32))
    slicer, axis = Slicer(volume.shape, Detail(*rng.integers(1, 20, 2).tolist()), (0, 2)), seed % 3
    stacks = slicer.joined(
        piece
        for span in reversed(cut(volume.shape[axis], int(rng.integers(1, 9))))
        for piece in slicer.pieces(volume.narrow(axis, span.start, len(span)), axis, span.start)
    )
    for plane, both in enumerate(stacks):
        layers = volume.movedim(plane, 0)
        for reach, stack in zip(slicer.reaches, both, strict=True):
            means = [
                layers[max(at - reach, 0) : at + reach + 1].mean(0) for at in slicer.places(plane)
            ]
            assert torch.allclose(
                stack, avg_pool2d(torch.stack(means), slicer.binning, ceil_mode=True)
            )


def test_boxes_on_the_same_rows_take_one_read():
    volume, reads = torch.rand(4, 9, 20), []
    boxes = [(range(4), range(y, y + 3), range(x, x + 5)) for x in (12, 0, 3) for y in (0, 5)]

    def read(box):
        reads.append(box)
        return volume[np.ix_(*box)]

    blocks = dict(read_together(boxes, read))
    assert len(reads) == 2
    assert all(torch.equal(blocks[box], volume[np.ix_(*box)]) for box in boxes)
