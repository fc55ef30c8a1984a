PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-all bench lint

demo: $(INSTALLED)
	$(BIN)/python examples/migrate_digits.py docs/digits.png

test: lint
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: test $(INSTALLED)-all $(INSTALLED)-libtpu
	$(BIN)/pytest -q -n 2 -m slow
	tests/originals/run
	tests/devices/run_tpu

bench: $(INSTALLED)
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/migration.py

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

# The TPU compiler stays off the environment's path: only tests/devices/run_tpu loads it.
$(INSTALLED)-libtpu: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/libtpu libtpu==0.0.42.1
	touch $@
