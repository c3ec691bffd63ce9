from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ddw.inference.blocks import spread_boxes
from ddw.physics.view import View
from ddw.reporting import unseen
from ddw.reporting.unseen import Footprint, grown, unseen_boxes
from ddw.volumes.volume import Axes

SHAPE = (20, 50, 70)
CORNERS = st.lists(st.tuples(*(st.integers(0, n - 4) for n in SHAPE)), min_size=1, max_size=12)


def tomogram(fullness=lambda _: 1, shape=SHAPE, view=View(), axes=Axes()):  # noqa: B008
    mask, volume = SimpleNamespace(depth=6, fullness=fullness), SimpleNamespace(shape=shape)
    known = {"statistics": SimpleNamespace(mask=mask), "volumes": [SimpleNamespace(source=volume)]}
    return SimpleNamespace(shape=shape, view=view, axes=axes, **known)


def footprint_of(fitting, val, edge, shape=SHAPE):
    own = tomogram(shape=shape)
    return Footprint(*(unseen._placed(np.array(one), edge, own, own) for one in (fitting, val)))


def uses(boxes):
    count = np.zeros(SHAPE, int)
    for box in boxes:
        count[np.ix_(*box)] += 1
    return count


@given(CORNERS, CORNERS)
def test_unseen_boxes_share_no_voxel_with_a_fitting_subtomo_or_each_other(fitting, val):
    voxels = np.pad(np.arange(np.prod(SHAPE)).reshape(SHAPE), (0, 12), "reflect")
    seen = [voxels[z : z + 12, y : y + 12, x : x + 12] for z, y, x in fitting]
    footprint = footprint_of(fitting, val, 12)
    boxes = unseen_boxes(tomogram(), footprint, 16, 6)
    count = uses(grown(boxes, tomogram(), footprint, 32, 8 * 16**3))
    assert uses(boxes).sum() <= count.sum() <= 8 * 16**3
    assert count.max() <= 1
    assert not count.ravel()[np.ravel(seen)].any()


def test_a_validation_subtomo_serves_where_no_whole_box_is_clear():
    footprint = footprint_of([[0, 0, 12], [0, 12, 0], [0, 12, 12]], [[0, 0, 0]], 12, (12, 24, 24))
    assert unseen_boxes(tomogram(shape=(12, 24, 24)), footprint, 16, 4) == [(range(12),) * 3]


def test_a_subtomo_is_placed_through_both_views():
    then = tomogram(view=View((None, (10, 50), None), 2.0), axes=Axes(1, 0), shape=(20, 10, 35))
    now = tomogram(view=View((None, None, (30, 70))))
    assert unseen._placed(np.array([[1, 2, 20]]), 4, then, now).tolist() == [
        [[4, 12, 10], [12, 20, 18]]
    ]


def test_a_lone_box_takes_in_the_unseen_corner():
    footprint = footprint_of([[0, 26, 0], [0, 0, 35]], [[0, 0, 0]], 20)
    boxes = grown([(range(16),) * 3], tomogram(), footprint, 48, 10**6)
    assert boxes == [(range(16), range(24), range(32))]


def test_unseen_boxes_lie_where_the_specimen_is_fullest():
    footprint = footprint_of([[0, 0, 30]], [[0, 0, 0]], 12)
    boxes = unseen_boxes(tomogram(lambda box: 0.2 + 0.3 * (box[2].start > 45)), footprint, 16, 4)
    assert uses(boxes).any()
    assert not uses(boxes)[..., :45].any()


def test_boxes_keep_to_the_mask_unless_it_leaves_none():
    right = spread_boxes(tomogram(lambda box: box[2].start >= 35), 16, 4)
    assert len(right) == 4
    assert not uses(right)[..., :35].any()
    assert uses(spread_boxes(tomogram(lambda _: 0), 16, 4)).sum() == 4 * 16**3
