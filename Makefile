PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: pretrain demo test quick lint benchmark chaos fuzz gpu-check image docs

demo: $(VENV)/.installed
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.developer
	$(BIN)/pytest --numprocesses 2 --dist worksteal

quick: $(VENV)/.developer
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m "not slow"

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make benchmark FOLDERS='lamella cell' TIME_LIMIT=4m PEER='other=restore.sh {even} {odd} {out}'
export PEER RESULT
benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks.quality $(FOLDERS) $(if $(TIME_LIMIT),--time-limit $(TIME_LIMIT)) \
		$(if $(PEER),--peer "$$PEER") $(if $(RESULT),--result "$$RESULT")

chaos: $(VENV)/.installed
	$(BIN)/python -m benchmarks.chaos --ranks 1 --kills 200
	$(BIN)/python -m benchmarks.chaos --ranks 2 --kills 200
	$(BIN)/python -m benchmarks.chaos --recipe paper

# make fuzz MINUTES=1; that long for each reader
MINUTES ?= 10
fuzz: $(VENV)/.installed
	$(BIN)/python -m benchmarks.fuzz --minutes $(MINUTES)

# Installs nothing, so that it works with no network: it uses $(VENV) if that exists, or $(PYTHON).
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

# make image ENGINE=buildah BASE=... BUILD_FLAGS=...
image:
	docker/build.sh

# Goes on from the shipped weights, with a seed that they have not seen. docs/general-model.md
# make pretrain PRETRAIN='--steps 100000 --averaged-steps 50000 --gpu 0,1 --batch-size 2'
pretrain: $(VENV)/.installed
	$(BIN)/ddw pretrain --output-dir pretrained --init-from ddw/models/general.safetensors \
		--seed 100 $(PRETRAIN)

docs: $(VENV)/.installed
	$(BIN)/python -m ddw.reference > docs/options.md
	$(BIN)/python -m ddw.stub > ddw/api.pyi

$(VENV)/.installed: setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable '.[benchmarks]'
	touch $@

$(VENV)/.developer: $(VENV)/.installed
	$(PIP) --editable '.[s3,napari,test,lint]'
	touch $@
