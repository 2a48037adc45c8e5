PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest
PYTEST := pytest --numprocesses 2 --dist loadgroup
# With cached bytecode, as the tests start many processes.
TESTING := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
# pip or uv. uv is several times quicker, but of pip's settings it is given only find-links.
INSTALLER ?= pip
BARE := .venv-bare
# The folder that `make gpu` takes its packages from, and the GPU machine's Python and torch.version.cuda.
WHEELS ?= wheels
GPU_PYTHON ?= 3.12
GPU_CUDA ?= 13.0

.PHONY: install demo test test-all test-oldest lint docs bench wheels gpu gpu-rehearsal

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
ifeq ($(INSTALLER),uv)
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python .venv --constraint constraints.txt --editable '.[dev]' \
		$$($(BIN)/pip config list | sed -n "s/.*\.find-links='\(.*\)'/--find-links \1/p")
else
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
endif
	touch $@

demo: install
	$(BIN)/python train.py

# Options go in ARGS, as in: make test ARGS="tests/data -x"
test: install
	$(TESTING) $(BIN)/$(PYTEST) -m 'not slow' $(ARGS)

test-all: install
	$(TESTING) $(BIN)/$(PYTEST) $(ARGS)
	$(MAKE) test-oldest

test-oldest: $(OLDEST)/installed
	$(TESTING) $(OLDEST)/bin/$(PYTEST) -m 'not slow' $(ARGS)

# PYTHON must be the oldest that pyproject.toml allows, as old releases have no wheels for newer ones.
$(OLDEST)/installed: pyproject.toml constraints.txt tests/harness/oldest.py | .venv/installed
	$(PYTHON) -m venv $(OLDEST)
	$(BIN)/python -m tests.harness.oldest > $(OLDEST)/constraints.txt
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(OLDEST) \
		--constraint $(OLDEST)/constraints.txt --editable '.[dev]'
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a searchable site. Open SITE/index.html.
SITE ?= outputs/site
docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . $(SITE)
	cp $(SITE)/README.html $(SITE)/index.html

# preftune against TRL. Options go in ARGS, as in: make bench ARGS="--model FOLDER --data pairs.jsonl --work dpo"
bench: install
	$(BIN)/python -m benchmarks.training $(ARGS)

# All that `make gpu` needs beside torch and transformers, for a machine without a network.
wheels: install
	$(BIN)/python -m benchmarks.gpu.wheels $(WHEELS) --python $(GPU_PYTHON) --cuda $(GPU_CUDA)

# The GPU tests, a race with TRL, a profile and the plan's error, written to outputs/gpu.json. It runs on the
# machine's own PYTHON if there are wheels, and else in .venv. Options go in ARGS, as in: make gpu ARGS="--minutes 15"
gpu:
	@if [ -d $(WHEELS) ]; then \
		exec $(PYTHON) -B -m benchmarks.gpu --wheels $(WHEELS) $(ARGS); \
	fi; \
	echo "There is no folder $(WHEELS) of 'make wheels', so this installs .venv, which needs a network."; \
	$(MAKE) install && exec $(BIN)/python -m benchmarks.gpu $(ARGS)

# `make gpu` on the CPU with tiny models, cut off from the network and with only torch 2.11 and transformers 5.17.
gpu-rehearsal: $(BARE)/wheels/manifest.json
	unshare --net --map-root-user $(MAKE) gpu PYTHON=$(BARE)/bin/python WHEELS=$(BARE)/wheels \
		ARGS="--rehearse --report outputs/gpu-rehearsal.json $(ARGS)"

$(BARE)/installed: | .venv/installed
	$(PYTHON) -m venv --without-pip $(BARE)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BARE) torch==2.11.0 transformers==5.17.0
	touch $@

$(BARE)/wheels/manifest.json: .venv/installed benchmarks/gpu/wheels.py | $(BARE)/installed
	$(MAKE) wheels WHEELS=$(@D) GPU_PYTHON=$$($(BARE)/bin/python -c 'import sys; print(*sys.version_info[:2], sep=".")')
