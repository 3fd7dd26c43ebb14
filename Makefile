VENV ?= .venv
BIN = $(VENV)/bin
DEMO = build/demo
# Two processes of one thread each run the tests faster than one process of two threads.
ONE_THREAD = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
TWO_WORKERS = --numprocesses 2 --dist loadfile
OLDEST ?= build/oldest
OLDEST_PYTHON ?= 3.10
HOSTS ?= build/hosts
# The version that .python-version names, where it is installed: ONNX Runtime and TensorRT have no build for a later one.
BASE_PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
# gpu-check installs nothing: it uses the virtual environment if there is one, and the system's packages if not.
PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)

.PHONY: install lock demo docs test test-fast test-oldest test-hosts lint gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt constraints.txt pyproject.toml
	$(BASE_PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt --build-constraint constraints.txt -r requirements.txt
	touch $@

# Pins every direct and indirect dependency of the three environments. The files name no package index.
COMPILE = $(BIN)/uv pip compile --quiet --upgrade --no-annotate --no-emit-package ecam --custom-compile-command 'make lock'
lock:
	$(COMPILE) --universal --python-version $$(cat .python-version) requirements.txt .ci/build.in -o constraints.txt
	$(COMPILE) --python-version 3.10 --resolution lowest-direct --extra cpu --extra rtx pyproject.toml -o .ci/oldest-runtime.txt
	$(COMPILE) --python-version 3.10 .ci/oldest.in -c .ci/oldest-runtime.txt -o .ci/oldest-tools.txt
	$(COMPILE) --python /usr/bin/python3 .ci/hosts.in -o .ci/hosts.txt

# Fine-tunes the reference model, so that it downloads no weights.
demo: install
	rm -rf $(DEMO)
	$(BIN)/python training/synthesize.py $(DEMO)/data
	$(BIN)/python training/train.py $(DEMO)/data/manifest.csv --out $(DEMO) --steps 60 \
		--init export/ecam_export/reference.safetensors --notes "Fine-tuned on synthetic frames."
	$(BIN)/python export/to_onnx.py $(DEMO)/model.safetensors --out $(DEMO)/model.onnx
	$(BIN)/python export/to_trt.py $(DEMO)/model.onnx --out $(DEMO)/model.engine
	$(BIN)/ecam predict $(DEMO)/model.onnx $(DEMO)/data/frames --csv $(DEMO)/scores.csv --overlay $(DEMO)/overlays
	$(BIN)/python benchmarks/parity.py $(DEMO)/model.onnx --json $(DEMO)/parity.json
	$(BIN)/python benchmarks/latency.py $(DEMO)/model.onnx --sizes 458x308 696x308 --runs 30 --json $(DEMO)/latency.json
	@echo "Look at $(DEMO)/overlays/00006.png.overlay.png (synthetic)."

test: install
	$(ONE_THREAD) $(BIN)/pytest $(TWO_WORKERS)

test-fast: install
	$(ONE_THREAD) $(BIN)/pytest $(TWO_WORKERS) -m 'not slow'

# The runtime and the engine builder as on a Jetson: no PyTorch, and the oldest versions that pyproject.toml allows.
test-oldest: install
	$(BIN)/uv venv --quiet --clear --python $(OLDEST_PYTHON) $(OLDEST)
	$(BIN)/uv pip install --quiet --python $(OLDEST) -b constraints.txt -r .ci/oldest-runtime.txt -r .ci/oldest-tools.txt -e .
	$(BIN)/ecam export --out $(OLDEST)/reference.onnx
	$(ONE_THREAD) ECAM_REFERENCE=$(OLDEST)/reference.onnx $(OLDEST)/bin/pytest $(TWO_WORKERS) tests/runtime tests/export/engine \
		tests/integration/test_fresh_install.py \
		$(foreach name,firefox marking playback,--ignore tests/runtime/apps/review/test_$(name).py)

# Holoscan has no build for our Python, and GStreamer's bindings are the system's. So this takes the system's Python.
test-hosts: install
	$(BIN)/uv venv --quiet --clear --system-site-packages --python /usr/bin/python3 $(HOSTS)
	$(BIN)/uv pip install --quiet --python $(HOSTS) -b constraints.txt -r .ci/hosts.txt -e .
	$(BIN)/ecam export --out $(HOSTS)/reference.onnx
	ECAM_HOSTS=1 ECAM_REFERENCE=$(HOSTS)/reference.onnx $(HOSTS)/bin/pytest tests/integration/hosts/test_frameworks.py

docs: install
	$(BIN)/python tools/generate_api_reference.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check:
	PYTHONPATH=$(CURDIR)/runtime:$(CURDIR)/training:$(CURDIR)/export $(PYTHON) benchmarks/gpu_check.py $(MODEL)
