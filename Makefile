PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal --quiet
CHART ?= docs/networks.svg

# For the GPU targets, PYTHON=... names an existing environment, and then nothing is installed.
ifeq ($(origin PYTHON),file)
GPU_PYTHON := $(BIN)/python
GPU_SETUP := .venv/has-dev
else
GPU_PYTHON := $(PYTHON)
endif

.PHONY: demo test test-quick test-slow bytecode test-gpu fuzz fuzz-cuda lint resnet18 detect speech quantize train schedule algorithms cluster apps docs bench bench-gpu visit-gpu

demo: .venv/has-dev
	$(BIN)/python examples/demo.py

# The linters use one core, so they run beside the tests.
test: .venv/has-dev
	$(MAKE) --no-print-directory --jobs=2 lint test-quick

test-quick: bytecode
	$(PYTEST)

test-slow: bytecode
	$(PYTEST) -m slow

# Many tests start a Python, and where bytecode is not kept, each would compile the package again.
bytecode: .venv/has-dev
	$(BIN)/python -m compileall -q tinyconv

SEED ?= 0
fuzz: .venv/has-dev
	$(BIN)/python -m tests.fuzzing.run $(if $(CASES),--cases $(CASES)) --seed $(SEED)

fuzz-cuda: .venv/has-dev
	$(BIN)/python -m tests.fuzzing.cuda $(if $(CASES),--cases $(CASES)) --seed $(SEED)

test-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m benchmarks.gpu check

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

resnet18: .venv/has-examples
	$(BIN)/python examples/resnet18.py

detect: .venv/has-examples
	$(BIN)/python examples/detect.py

speech: .venv/has-examples
	$(BIN)/python examples/speech.py

quantize: .venv/has-examples
	$(BIN)/python examples/quantize.py

train: .venv/has-dev
	$(BIN)/python examples/train.py

schedule: .venv/has-dev
	$(BIN)/python examples/schedule.py

algorithms: .venv/has-dev
	$(BIN)/python examples/algorithms.py

cluster: .venv/has-dev
	$(BIN)/python examples/cluster.py

# RapidOCR's own requirements name the OpenCV that needs a display.
apps: .venv/has-apps
	$(BIN)/python -m pip install --quiet --no-deps rapidocr-onnxruntime==1.4.4
	$(BIN)/python examples/applications.py

docs: .venv/has-dev
	$(BIN)/python docs/generate_ops.py
	$(BIN)/python docs/generate_walkthrough.py

bench: .venv/has-bench
	$(BIN)/python benchmarks/race.py networks --chart $(CHART)
	$(BIN)/python benchmarks/race.py zoo
	$(BIN)/python benchmarks/race.py others
	$(BIN)/python benchmarks/race.py layers
	$(BIN)/python benchmarks/sizes.py
	$(BIN)/python benchmarks/streams.py
	$(BIN)/python benchmarks/detectors.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/loops.py
	$(BIN)/python benchmarks/narrow.py int8
	$(BIN)/python benchmarks/narrow.py bfloat16
	$(BIN)/python benchmarks/peak.py
	[ "$$(uname -m)" != x86_64 ] || $(BIN)/python benchmarks/peak.py x86-64-v3
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/choices.py
	$(BIN)/python benchmarks/tuning.py
	$(BIN)/python benchmarks/passed_weights.py
	$(BIN)/python benchmarks/safeguards.py
	$(BIN)/python benchmarks/kernels.py
	$(BIN)/python examples/algorithms.py $(dir $(CHART))algorithms.svg
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/serving.py
	$(BIN)/python benchmarks/starting.py

bench-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m benchmarks.gpu race

visit-gpu: $(GPU_SETUP)
	$(GPU_PYTHON) -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs the package with one extra, again whenever its requirements change.
.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
