import numpy as np
import torch

from ddw.volumes.volume import read_together


def test_boxes_on_the_same_rows_take_one_read():
    volume, reads = torch.rand(4, 9, 20), []
    boxes = [(range(4), range(y, y + 3), range(x, x + 5)) for x in (12, 0, 3) for y in (0, 5)]

    def read(box):
        reads.append(box)
        return volume[np.ix_(*box)]

    blocks = dict(read_together(boxes, read))
    assert len(reads) == 2
    assert all(torch.equal(blocks[box], volume[np.ix_(*box)]) for box in boxes)
