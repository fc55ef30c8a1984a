PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-all test-slow test-originals test-tpu test-installs dist bench bench-gpu lint
.PHONY: test-oldest test-colab test-newest docs tables
.NOTPARALLEL:

demo: $(INSTALLED)
	mkdir -p build
	$(BIN)/python examples/migrate_digits.py build/digits.png

# XLA's older CPU emitters compile in half the time. The other suites use the default ones.
test: lint
	XLA_FLAGS=--xla_cpu_use_fusion_emitters=false $(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-all: test docs test-slow test-originals test-tpu test-installs test-oldest test-colab test-newest

# The notebooks run in test-colab.
test-slow: $(INSTALLED)-all
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow --ignore tests/test_notebooks.py

# A file stays with one worker, because some have a fixture that takes minutes.
test-originals: $(INSTALLED)-all
	tests/originals/run -n 2 --dist loadfile

test-tpu: $(INSTALLED)-libtpu
	tests/devices/run_tpu

test-installs: dist
	$(BIN)/pytest -q -n 2 tests/packaging/check_installs.py

# These need micromamba. Each takes its own sample; without --sample every case runs.
test-oldest test-colab test-newest: test-%: dist
	PYTEST_ADDOPTS="-n 2" tests/packaging/run_versions $* --sample $*

# The wheel is built from the sdist, so it tests that too.
dist: $(INSTALLED)-uv
	rm -rf dist
	$(BIN)/uv build --quiet --python $(BIN)/python

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/migration.py
	$(BIN)/python benchmarks/background_save.py
	$(BIN)/python benchmarks/schedule_table.py
	$(BIN)/python benchmarks/stacked_layers.py

# This uses the torch and JAX that the machine has, not .venv.
bench-gpu:
	$(PYTHON) benchmarks/accelerator.py

# Fails on a broken link or anchor, and on a public name that the API reference does not show.
docs: $(INSTALLED)-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

tables: $(INSTALLED)
	$(BIN)/python tools/tables.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first and alone, so that a CPU build is kept where pip can find one.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(INSTALLED)-all: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev-all]"
	touch $@

$(INSTALLED)-docs: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[docs]"
	touch $@

$(INSTALLED)-uv: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	touch $@

# The TPU compiler stays off the environment's path: only tests/devices/run_tpu loads it.
$(INSTALLED)-libtpu: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/libtpu libtpu==0.0.42.1
	touch $@
