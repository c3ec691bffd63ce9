import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ddw.reporting.blocks import Footprint, grown, spread_boxes, unseen_boxes

SHAPE = (20, 50, 70)
CORNERS = st.lists(st.tuples(*(st.integers(0, n - 4) for n in SHAPE)), min_size=1, max_size=12)


def uses(boxes):
    count = np.zeros(SHAPE, int)
    for box in boxes:
        count[np.ix_(*box)] += 1
    return count


@given(CORNERS, CORNERS)
def test_unseen_boxes_share_no_voxel_with_a_fitting_subtomo_or_each_other(fitting, val):
    voxels = np.pad(np.arange(np.prod(SHAPE)).reshape(SHAPE), (0, 12), "reflect")
    seen = [voxels[z : z + 12, y : y + 12, x : x + 12] for z, y, x in fitting]
    footprint = Footprint(np.array(fitting), np.array(val), 12)
    boxes = unseen_boxes(SHAPE, 16, 6, footprint, 6, lambda _: True)
    count = uses(grown(boxes, SHAPE, footprint, lambda _: True, 32, 8 * 16**3))
    assert uses(boxes).sum() <= count.sum() <= 8 * 16**3
    assert count.max() <= 1
    assert not count.ravel()[np.ravel(seen)].any()


def test_a_validation_subtomo_serves_where_no_whole_box_is_clear():
    footprint = Footprint(
        np.array([[0, 0, 12], [0, 12, 0], [0, 12, 12]]), np.array([[0, 0, 0]]), 12
    )
    assert unseen_boxes((12, 24, 24), 16, 4, footprint, 6, lambda _: True) == [(range(12),) * 3]


def test_a_lone_box_takes_in_the_unseen_corner():
    footprint = Footprint(np.array([[0, 26, 0], [0, 0, 35]]), np.array([[0, 0, 0]]), 20)
    boxes = grown([(range(16),) * 3], SHAPE, footprint, lambda _: 1, 48, 10**6)
    assert boxes == [(range(16), range(24), range(32))]


def test_unseen_boxes_lie_where_the_specimen_is_fullest():
    footprint = Footprint(np.array([[0, 0, 30]]), np.array([[0, 0, 0]]), 12)
    boxes = unseen_boxes(SHAPE, 16, 4, footprint, 6, lambda box: 0.2 + 0.3 * (box[2].start > 45))
    assert uses(boxes).any()
    assert not uses(boxes)[..., :45].any()


def test_boxes_keep_to_the_mask_unless_it_leaves_none():
    right = spread_boxes(SHAPE, 16, 4, 6, lambda box: box[2].start >= 35)
    assert len(right) == 4
    assert not uses(right)[..., :35].any()
    assert uses(spread_boxes(SHAPE, 16, 4, 6, lambda _: False)).sum() == 4 * 16**3
