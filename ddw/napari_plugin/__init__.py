"""The napari plugin. It calls only the public names of `ddw`, and no other code imports Qt."""
