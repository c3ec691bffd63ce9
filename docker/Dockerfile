# From the repository's root:  docker build -f docker/Dockerfile -t ddw .
# This base covers V100 to Hopper. Blackwell needs a CUDA 13 base: --build-arg BASE=...
ARG BASE=pytorch/pytorch:2.13.0-cuda12.6-cudnn9-runtime
FROM ${BASE}

# The base's Python is the one with torch, even where the system manages it.
ENV PIP_BREAK_SYSTEM_PACKAGES=1

WORKDIR /opt/ddw
COPY setup.py pyproject.toml constraints.txt README.md LICENSE ./
COPY ddw ddw
# hadolint ignore=DL3013
RUN python3 -m pip install --no-cache-dir --constraint constraints.txt ".[s3,zarr]"

# Any user id works: it needs no entry in /etc/passwd and no home folder.
ENV HOME=/tmp \
    USER=ddw \
    PYTHONNOUSERSITE=1

WORKDIR /data
ENTRYPOINT ["ddw"]
CMD ["--help"]
