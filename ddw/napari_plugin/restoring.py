"""The widget that calls `ddw.restore` on a layer, or on a box in it, in a worker thread."""

import threading
from itertools import permutations
from typing import Any

import napari
import numpy as np
import torch
from magicgui.widgets import ComboBox, Container, FileEdit, FloatSpinBox, ProgressBar, PushButton
from napari.layers import Image, Layer, Shapes
from napari.utils.notifications import show_error
from qtpy.QtWidgets import QApplication
from superqt.utils import create_worker, ensure_main_thread

import ddw
from ddw.napari_plugin.layers import contrast_limits

_GENERAL, _PROJECT = "general model", "a project's model"
_AXES = [("as the data shows", (None, None))] + [
    (f"beam {beam}, tilt axis {tilt}", (beam, tilt)) for beam, tilt in permutations("zyx", 2)
]


class Restoring(Container):
    def __init__(self, viewer: napari.Viewer) -> None:
        self._viewer, self._stop, self._busy = viewer, threading.Event(), False
        self.layer = ComboBox(label="layer", choices=self._volumes)
        self.box = ComboBox(label="box", choices=self._boxes, tooltip="Draw it in a Shapes layer.")
        self.voxel_size = FloatSpinBox(label="voxel (Å)", step=0.001, tooltip="0: not known")
        self.axes = ComboBox(label="axes", choices=_AXES)
        self.model = ComboBox(label="model", choices=[_GENERAL, _PROJECT])
        self.project = FileEdit(label="project", mode="d", enabled=False)
        gpus = [(f"GPU {index}", index) for index in range(torch.cuda.device_count())]
        self.device = ComboBox(label="device", choices=[*gpus, ("CPU", None)])
        self.button, self.progress = PushButton(text="Restore"), ProgressBar(label="")
        inputs = [self.layer, self.box, self.voxel_size, self.axes, self.model, self.project]
        super().__init__(widgets=[*inputs, self.device, self.button, self.progress])
        self.layer.changed.connect(self._describe)
        self.model.changed.connect(lambda one: setattr(self.project, "enabled", one == _PROJECT))
        self.button.clicked.connect(self._start_or_stop)
        QApplication.instance().aboutToQuit.connect(self._stop.set)
        self._describe()

    def _volumes(self, _: ComboBox) -> list[tuple[str, Image]]:
        images = [one for one in self._viewer.layers if isinstance(one, Image) and one.ndim == 3]
        return [
            (one.name, one) for one in images if one.metadata.get("ddw_kind", "input") == "input"
        ]

    def _boxes(self, _: ComboBox) -> list[tuple[str, Shapes | None]]:
        drawn = [(one.name, one) for one in self._viewer.layers if isinstance(one, Shapes)]
        return [("the whole layer", None), *drawn]

    def _describe(self) -> None:
        if (layer := self.layer.value) is not None:
            self.voxel_size.value = _voxel_size(layer)
            data, tomogram = layer.data, layer.metadata.get("ddw_tomogram")
            ours = isinstance(data, ddw.LazyVolume)
            self.axes.value = (data.beam_axis, data.tilt_axis) if ours else (None, None)
            if tomogram and tomogram.project_dir and self.model.value == _GENERAL:
                self.project.value = tomogram.project_dir

    def _start_or_stop(self) -> None:
        if self._busy:
            return self._stop.set()
        try:
            if (layer := self.layer.value) is None:
                raise ddw.InputError("Open a tomogram first.")
            box = box_in(layer, self.box.value)
        except ddw.DdwError as error:
            return show_error(str(error))
        size, own = self.voxel_size.value, _voxel_size(layer)
        size = own if abs(size - own) < 0.001 else size  # the spin box rounds
        options = {
            "voxel_size_angstrom": size or None,
            "beam_axis": self.axes.value[0],
            "tilt_axis": self.axes.value[1],
            "model": self.project.value if self.model.value == _PROJECT else None,
            "gpu": self.device.value,
        }
        data = layer.data[0] if layer.multiscale else layer.data
        self._stop.clear()
        self._busy, self.button.text, self.progress.value = True, "Stop", 0
        events: dict[str, Any] = {"errored": _show_failure, "finished": self._finish}
        events["returned"] = lambda volume: self._add(volume, layer, box)
        return create_worker(self._restore, data, box, options, _connect=events)

    def _restore(self, data: Any, box: tuple[slice, ...], options: dict[str, Any]) -> np.ndarray:
        halves = data.halves if isinstance(data, ddw.LazyVolume) else [data]
        arrays = [np.asarray(half[box]) for half in halves]
        volume = arrays if len(arrays) == 2 else arrays[0]
        return ddw.restore(volume, on_progress=self._advance, **options)

    def _advance(self, fraction: float) -> None:
        if self._stop.is_set():
            raise ddw.Interrupted("Restoring was stopped.")
        ensure_main_thread(setattr)(self.progress, "value", int(fraction * self.progress.max))

    def _add(self, volume: np.ndarray, layer: Image, box: tuple[slice, ...]) -> None:
        source = layer.metadata.get("ddw_tomogram")
        corner = layer.rotate @ (layer.scale * [span.start for span in box])
        self._viewer.add_image(
            volume,
            name=f"{layer.name} restored",
            scale=layer.scale,
            translate=layer.translate + corner,
            rotate=layer.rotate,
            affine=layer.affine,
            units=layer.units,
            rgb=False,
            contrast_limits=contrast_limits(volume),
            visible=any(one.metadata.get("ddw_tomogram") == source for one in self._viewer.layers),
            metadata={"ddw_kind": "restored", "ddw_restored_from": source},
        )

    def _finish(self) -> None:
        self._busy, self.button.text, self.progress.value = False, "Restore", 0


def box_in(layer: Image, shapes: Shapes | None) -> tuple[slice, ...]:
    """Around the selected shapes, or all. It is whole along an axis on which they are flat."""
    shape = layer.data.shape
    if shapes is None:
        return tuple(slice(0, length) for length in shape)
    if shapes.ndim != 3 or not shapes.data:
        raise ddw.InputError(f"Draw a rectangle on the tomogram in {shapes.name}.")
    drawn = np.concatenate([shapes.data[i] for i in shapes.selected_data or range(shapes.nshapes)])
    units = _angstroms(shapes), _angstroms(layer)
    ratio = units[0] / units[1] if all(units) else 1.0
    corners = [layer.world_to_data(np.multiply(shapes.data_to_world(at), ratio)) for at in drawn]
    lows, highs = np.rint([np.min(corners, 0), np.max(corners, 0)]).astype(int).tolist()
    box = tuple(
        slice(max(low, 0), min(high + 1, length)) if low < high else slice(0, length)
        for low, high, length in zip(lows, highs, shape, strict=True)
    )
    if any(span.start >= span.stop for span in box):
        raise ddw.InputError(f"The box in {shapes.name} lies outside {layer.name}. Draw it again.")
    return box


def _angstroms(layer: Layer) -> float:
    """In the layer's unit; 0 if that is not a length."""
    unit = layer.units[-1]
    return (1 * unit).m_as("angstrom") if unit.is_compatible_with("angstrom") else 0.0


def _voxel_size(layer: Layer) -> float:
    return float(abs(layer.scale[-1]) * _angstroms(layer))


def _show_failure(error: Exception) -> None:
    if not isinstance(error, ddw.DdwError):
        raise error
    if not isinstance(error, ddw.Interrupted):
        show_error(str(error))
