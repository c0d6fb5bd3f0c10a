# `make PYTHON=python3.13` builds .venv with that interpreter and not the one in .python-version.
PYTHON ?=
BIN := .venv/bin
ROBOT_VERSION := 3.12
ROBOT_BIN := .venv-robot/bin
ROS_BIN := .venv-ros/bin
# Without cached bytecode, each process that a test starts takes twice as long to import torch.
PARALLEL_PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 \
	$(BIN)/pytest -q --numprocesses=$$(($$(nproc) + 1)) --maxprocesses=8 --dist=worksteal

# Any Python 3.9 or newer runs the script. The search starts in /, because in this directory a
# pyenv shim selects .python-version and fails if that version is not installed.
BOOTSTRAP_PYTHON = $(shell cd / && for name in python3 python /usr/bin/python3 '$(PYTHON)'; do \
	"$$name" -c 'import sys; assert sys.version_info >= (3, 9); print(sys.executable)' \
	2>/dev/null && break; done)
NO_PYTHON = $(error no working python3 on PATH; install Python $(file < .python-version))
CREATE_ENVIRONMENT = '$(or $(BOOTSTRAP_PYTHON),$(NO_PYTHON))' scripts/create_environment.py

.PHONY: demo test test-robot test-sweep lint install install-robot install-ros
# The environments share .tools, and the tests assume that they have the cores to themselves.
.NOTPARALLEL:

demo: install
	$(BIN)/safe-agent demo

test: install
	$(PARALLEL_PYTEST)

test-robot: install install-robot
	$(ROBOT_BIN)/pytest -q --robot-only --training-python=$(BIN)/python \
		tests/deploy tests/integration/test_released_*.py

test-sweep: install
	tests/ros/isolated $(BIN)/pytest -q tests/agent/sweeps/on_ray.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install:
	@$(CREATE_ENVIRONMENT) --version "$$(cat .python-version)" --python '$(PYTHON)' .venv \
		-e '.[train,sweep,dev]'

install-robot:
	@$(CREATE_ENVIRONMENT) --version $(ROBOT_VERSION) .venv-robot -e . hypothesis onnx pytest

install-ros:
	@$(CREATE_ENVIRONMENT) --version $(ROBOT_VERSION) .venv-ros \
		-e . -r tests/ros/requirements.txt onnx pytest

# The runtime's longer checks. docs/runtime-checks.md describes them.
.PHONY: test-ros coverage mutation faults fuzz wheels latency soak

test-ros: install-ros
	tests/ros/isolated $(ROS_BIN)/python -m pytest -q --confcutdir=tests/ros tests/ros

coverage mutation: install
	PYTHONPATH=tests $(BIN)/python -m stress.coverage_and_mutation $@

faults: install
	PYTHONPATH=tests $(BIN)/python -m stress.fault_campaign

fuzz: install
	PYTHONPATH=tests $(BIN)/python -m stress.fuzz

wheels: install
	$(BIN)/python benchmarks/wheels.py

latency: install install-ros
	$(BIN)/python benchmarks/latency.py $(BUNDLE) --ros-python $(ROS_BIN)/python

soak: install
	$(BIN)/python benchmarks/soak.py $(BUNDLE)
