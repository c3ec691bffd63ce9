name: ddw
display_name: ddw
contributions:
  commands:
    - id: ddw.read
      title: Open a ddw project or a tomogram
      python_name: ddw.napari_plugin.layers:reader_for
    - id: ddw.panel
      title: Step through tomograms, and restore one
      python_name: ddw.napari_plugin.window:Panel
  readers:
    - command: ddw.read
      accepts_directories: true
      filename_patterns: ["*.mrc", "*.rec", "*.zarr"]
  widgets:
    - command: ddw.panel
      display_name: Tomograms
