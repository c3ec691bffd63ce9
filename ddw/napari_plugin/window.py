"""The panel, which steps through a project's tomograms, and the window of `ddw view`."""

import napari
from magicgui.widgets import ComboBox, Container, PushButton
from napari.layers import Layer

import ddw
from ddw.napari_plugin.layers import layers_of
from ddw.napari_plugin.restoring import Restoring


class Panel(Container):
    """Follows the project that was opened last."""

    def __init__(self, viewer: napari.Viewer) -> None:
        self._viewer = viewer
        self._tomograms: list[ddw.RestoredTomogram] = []
        self.tomogram = ComboBox(label="tomogram", choices=self._choices)
        self.previous, self.next = PushButton(text="Previous"), PushButton(text="Next")
        self.restoring = Restoring(viewer)
        steps = Container(widgets=[self.previous, self.next], layout="horizontal", labels=False)
        super().__init__(widgets=[self.tomogram, steps, self.restoring], labels=False)
        self.native.layout().addStretch()
        self.tomogram.changed.connect(self._show)
        self.previous.clicked.connect(lambda: self._step(-1))
        self.next.clicked.connect(lambda: self._step(1))
        viewer.layers.events.inserted.connect(lambda event: self._follow(event.value))
        for layer in viewer.layers:
            self._follow(layer)

    def _choices(self, _: ComboBox) -> list[tuple[str, int]]:
        return [(f"{index + 1}: {one.name}", index) for index, one in enumerate(self._tomograms)]

    def _follow(self, layer: Layer) -> None:
        if tomograms := _opened_with(layer):
            if tomograms is not self._tomograms and self._viewer.dims.ndim == 3:
                beam = "zyx".index(layer.data.beam_axis or "z")
                self._viewer.dims.order = (beam, *(axis for axis in range(3) if axis != beam))
            with self.tomogram.changed.blocked():
                self._tomograms = tomograms
                self.tomogram.reset_choices()
                self.tomogram.value = tomograms.index(layer.metadata["ddw_tomogram"])

    def _step(self, by: int) -> None:
        if self._tomograms:
            self.tomogram.value = (self.tomogram.value + by) % len(self._tomograms)

    def _show(self, index: int) -> None:
        """What was restored here is kept, but is only seen with its own tomogram."""
        layers, shown = self._viewer.layers, self._tomograms[index]
        old = [one for one in layers if _opened_with(one) is self._tomograms]
        visible = {one.metadata["ddw_kind"]: one.visible for one in old}
        for at, (volume, options, _) in enumerate(layers_of(self._tomograms, shown)):
            layer = self._viewer.add_image(volume, **options)
            layer.visible = visible.get(layer.metadata["ddw_kind"], layer.visible)
            layers.move(len(layers) - 1, at)
        for layer in old:
            layers.remove(layer)
        for layer in layers:
            if source := layer.metadata.get("ddw_restored_from"):
                layer.visible = source == shown


def _opened_with(layer: Layer) -> list[ddw.RestoredTomogram] | None:
    """None for what a user made of our layers, such as labels, which inherit their metadata."""
    return layer.metadata.get("ddw_tomograms") if isinstance(layer.data, ddw.LazyVolume) else None


def show(path: str) -> None:
    """Returns when the window is closed."""
    tomograms = ddw.open_results(path)
    layers = layers_of(tomograms, tomograms[0])
    viewer = napari.Viewer(title=f"ddw: {path}")
    for volume, options, _ in layers:
        viewer.add_image(volume, **options)
    viewer.window.add_dock_widget(Panel(viewer), name="Tomograms (ddw)")
    viewer.scale_bar.visible = True
    napari.run()
