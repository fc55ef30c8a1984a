PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-all lint

demo: $(INSTALLED)
	$(BIN)/python examples/migrate_digits.py docs/digits.png

test: lint
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: test $(INSTALLED)-all
	$(BIN)/pytest -q -n 2 -m slow
	tests/originals/run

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
