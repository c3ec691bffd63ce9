"""Package metadata. constraints.txt pins the versions that the tests run on."""

import runpy
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="ddw",
    version=runpy.run_path(str(HERE / "ddw" / "version.py"))["VERSION"],
    description="Self-supervised denoising and missing-wedge filling for cryo-electron tomograms",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="BSD-3-Clause",
    python_requires=">=3.11",
    packages=find_packages(include=["ddw", "ddw.*"]),
    package_data={
        "ddw": ["py.typed", "api.pyi"],
        "": ["page/*", "*.safetensors"],
        "ddw.napari_plugin": ["napari.yaml"],
    },
    entry_points={
        "console_scripts": ["ddw = ddw.app:main"],
        "napari.manifest": ["ddw = ddw.napari_plugin:napari.yaml"],
    },
    install_requires=[
        "torch>=2.10",
        "pytorch-lightning>=2.6,<2.7",
        "numpy>=1.26",
        "mrcfile>=1.5",
        "typer>=0.15",
        "tqdm>=4.66",
        "pydantic>=2.11",
        "PyYAML>=6",
        "chardet>=7.8",
        "psutil>=5.9",
        "tensorboard>=2.16",
        "Jinja2>=3.1",
        "pillow>=10",
        "safetensors>=0.4",
    ],
    extras_require={
        "s3": ["fsspec", "s3fs>=2025.1"],
        "zarr": ["zarr>=2.18"],
        "napari": ["napari>=0.10", "PySide6-Essentials>=6.8"],
        "benchmarks": ["matplotlib>=3.8", "scipy"],
        "test": [
            "pytest",
            "pytest-xdist",
            "pytest-timeout",
            "hypothesis",
            "scipy",
            "moto[server]",
            "playwright",
            "starfile",
            "torch-ctf",
            "zarr",
            "setuptools>=71",
        ],
        "lint": ["ruff", "mypy", "import-linter", "types-PyYAML", "types-tqdm"],
    },
)
