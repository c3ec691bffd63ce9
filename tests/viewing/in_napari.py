"""A user's steps in napari. test_napari.py runs this under a virtual display."""

import sys
import threading
import time
from pathlib import Path

import mrcfile
import numpy as np

import ddw

site, project, turned = map(Path, sys.argv[1:])
assert Path(ddw.__file__).is_relative_to(site)
first, second = ddw.open_results(project)
assert not {"napari", "qtpy", "PySide6"} & set(sys.modules)

import napari  # noqa: E402
from napari.utils.notifications import notification_manager  # noqa: E402
from qtpy.QtCore import QTimer  # noqa: E402
from qtpy.QtWidgets import QApplication  # noqa: E402

faults = []
sys.excepthook = lambda *fault: (faults.append(fault), sys.__excepthook__(*fault))


def names(viewer):
    return [layer.name for layer in viewer.layers]


def wait_for(widget):
    deadline = time.monotonic() + 200
    while widget.button.text != "Restore":
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.02)


def restored(viewer, widget):
    count = len(viewer.layers)
    widget.button.native.click()
    assert len(viewer.layers) == count and widget.button.text == "Stop"
    wait_for(widget)
    assert len(viewer.layers) == count + 1, notification_manager.records
    return viewer.layers[-1]


def halves(pattern):
    return [mrcfile.read(str(pattern).format(half)) for half in ("even", "odd")]


def steps_through_a_project(viewer, panel):
    assert names(viewer) == ["TS_1 input", "TS_1 result", "TS_1 mask", "TS_1 confidence"]
    assert all(list(layer.scale) == [12.5] * 3 for layer in viewer.layers)
    assert {str(unit) for layer in viewer.layers for unit in layer.units} == {"angstrom"}
    viewer.layers["TS_1 confidence"].visible = True
    viewer.dims.set_current_step(0, 9)
    panel.next.native.click()
    assert names(viewer) == ["TS_2 input", "TS_2 result", "TS_2 confidence"]
    assert viewer.layers["TS_2 confidence"].visible
    shown = viewer.layers["TS_2 result"].get_value((viewer.dims.point[0], 250, 375), world=True)
    assert shown == mrcfile.read(second.path)[9, 20, 30]
    viewer.layers["TS_2 confidence"].visible = False


def restores_with_the_general_model(viewer, panel):
    widget, progress = panel.restoring, []
    widget.progress.changed.connect(lambda at: progress.append((at, threading.current_thread())))
    layer = restored(viewer, widget)
    pair = tuple(halves(project.parent / "{}/TS_2.mrc"))
    np.testing.assert_array_equal(layer.data, ddw.restore(pair, voxel_size_angstrom=12.5))
    assert max(at for at, _ in progress) == widget.progress.max
    assert {thread for _, thread in progress} == {threading.main_thread()}
    panel.previous.native.click()
    assert names(viewer)[0] == "TS_1 input" and not layer.visible


def stops_and_tells_of_faults(viewer, panel):
    widget, before = panel.restoring, names(viewer)
    widget.button.native.click()
    widget.button.native.click()
    wait_for(widget)
    widget.model.value, widget.project.value = "a project's model", project.parent / "even"
    widget.button.native.click()
    wait_for(widget)
    assert "even" in notification_manager.records[-1].message
    assert names(viewer) == before


def restores_another_readers_layer(viewer, panel):
    volume, widget = halves(project.parent / "{}/TS_1.mrc")[0], panel.restoring
    widget.layer.value = viewer.add_image(volume, scale=(1.25,) * 3, units=("nm",) * 3)
    widget.model.value = "general model"
    expected = ddw.restore(volume, voxel_size_angstrom=12.5)
    np.testing.assert_array_equal(restored(viewer, widget).data, expected)


def restores_a_box_of_turned_files(viewer, panel):
    viewer.layers.clear()
    whole, result = viewer.open(turned, plugin="ddw")
    assert viewer.dims.order == (1, 0, 2)
    np.testing.assert_allclose(result.data_to_world((3, 4, 5)), whole.data_to_world((26, 8, 22)))
    corners = np.array([[10, 30, 20], [10, 30, 83], [73, 30, 83], [73, 30, 20]])
    widget, shapes = panel.restoring, viewer.add_shapes(corners * 0.625, units="nm", opacity=0.2)
    widget.box.value, widget.model.value, widget.project.value = (
        shapes,
        "a project's model",
        project,
    )
    assert (widget.voxel_size.value, widget.axes.value) == (6.25, ("y", "x"))
    layer = restored(viewer, widget)
    pair = [half[10:74, :, 20:84] for half in halves(turned.parent / "{}.mrc")]
    axes = {"beam_axis": "y", "tilt_axis": "x"}
    expected = ddw.restore(pair, voxel_size_angstrom=6.25, model=project, **axes)
    np.testing.assert_array_equal(layer.data, expected)
    np.testing.assert_allclose(layer.data_to_world((0, 0, 0)), whole.data_to_world((10, 0, 20)))


viewer = napari.Viewer()
viewer.open(project, plugin="ddw")
_, panel = viewer.window.add_plugin_dock_widget("ddw", "Tomograms")
steps_through_a_project(viewer, panel)
restores_with_the_general_model(viewer, panel)
stops_and_tells_of_faults(viewer, panel)
restores_another_readers_layer(viewer, panel)
restores_a_box_of_turned_files(viewer, panel)
viewer.close()


def look_and_close():
    viewer = napari.current_viewer()
    try:
        assert names(viewer) == ["TS_1 input", "TS_1 result", "TS_1 mask", "TS_1 confidence"]
        viewer.layers["TS_1 confidence"].visible = True
        assert viewer.screenshot(flash=False)[..., :3].std() > 10
        viewer.screenshot("finished.png", canvas_only=False, flash=False)
    finally:
        viewer.close()
        QApplication.quit()


run = napari.run
napari.run = lambda: (QTimer.singleShot(0, look_and_close), run())
ddw.view(first.path)
assert not faults
