PYTHON ?= python3
# TensorRT 8 has wheels for no later Python.
PYTHON_310 ?= 3.10
TF_PYTHON ?= $(PYTHON_310)
VENV := .venv
INSTALLED := $(VENV)/.installed
FOR_REPRO := $(VENV)/.for-repro
UV := $(VENV)/bin/uv
PIP ?= $(UV) pip

# DVC runs the first `python` on PATH.
export VIRTUAL_ENV := $(CURDIR)/$(VENV)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: repro test test-python-310 test-installs test-gpu test-slow lint install generated tf-trt

# Planning first gives our message for a fault in params.yaml that would stop DVC's own parser.
# A ZIP download has no git repository, and DVC needs one.
repro: $(FOR_REPRO)
	@test -e .git || git init --quiet
	$(VENV)/bin/python -m pipeline.stages.plan --params params.yaml
	$(VENV)/bin/dvc repro

test: $(INSTALLED)
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# A plain install on the oldest Python, which JetPack has, must convert a model.
test-python-310: | $(UV)
	$(UV) venv --allow-existing --python $(PYTHON_310) .venv-310
	$(PIP) install --python .venv-310 --editable . pytest hypothesis psutil
	.venv-310/bin/python -m pytest tests/end_to_end/test_oldest_python.py tests/unit/test_opset17.py

# The plain install must stay light, and a server needs only the runtime.
test-installs: $(INSTALLED)
	$(VENV)/bin/python -m pytest -m slow tests/end_to_end/test_install.py

test-gpu: $(INSTALLED)
	$(VENV)/bin/python -m pytest -m gpu

# The browser test needs `chromium` on PATH, or its path in CHROMIUM.
test-slow: $(INSTALLED) tf-trt
	$(PIP) install --constraint constraints.txt --editable '.[slow-tests]'
	$(VENV)/bin/python -m pytest -m slow

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Files that repeat another. A test fails when they fall behind.
generated: $(INSTALLED)
	$(VENV)/bin/python -m pipeline.config.schema > docs/params.schema.json
	for folder in . $(dir $(wildcard examples/*/params.yaml)); do cp pipeline/cli/template/dvc.yaml $$folder; done

install: $(INSTALLED)

# The environment of `path: tf-trt`, 5.6 GB. This TensorFlow brings its own TensorRT, and needs Python 3.9 or 3.10.
tf-trt: .venv-tf-trt/.installed

.venv-tf-trt/.installed: | $(UV)
	$(UV) venv --allow-existing --python $(TF_PYTHON) .venv-tf-trt
	$(PIP) install --python .venv-tf-trt 'tensorflow[and-cuda]==2.14.1' 'numpy<2'
	touch $@

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet 'uv>=0.10'

# Only what the default project needs. PyTorch's wheel asks for the Triton compiler, 0.9 GB, which no stage uses.
$(FOR_REPRO): pyproject.toml constraints.txt | $(UV)
	echo triton > $(VENV)/excludes.txt
	$(PIP) install --constraint constraints.txt --excludes $(VENV)/excludes.txt --editable '.[default-project]'
	touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(UV)
	$(PIP) install --constraint constraints.txt --editable '.[dev]'
	# The tests read only its protobuf schema, and its own pins would hold other packages back.
	$(PIP) install --constraint constraints.txt --no-deps tritonclient
	touch $(FOR_REPRO) $@
