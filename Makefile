# `make train ARGS="schedule=by_batches"` passes overrides on.
# `make test EXTRAS=all` installs every optional package, so that no test is skipped.
FITS := import sys, venv; sys.exit(not (3, 10) <= sys.version_info < (3, 14))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python3.10 python; do \
	$$p -c '$(FITS)' 2>/dev/null && echo $$p && break; done)
VENV ?= .venv
EXTRAS ?= dev
SITE ?= site
BIN := $(VENV)/bin
# A project has no benchmarks of its own, and runs those of its engine.
ENGINE = $$($(BIN)/python -c 'from evenstep.config.groups import template_root as t; print(t())')
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: train test test-slow lint format docs reference bench gpu-check slurm-check setup

train: $(VENV)/.installed
	$(BIN)/python -m evenstep train $(ARGS)

test: setup
	$(PYTEST) -m "not slow" $(ARGS)

# Status 5 means that no test is marked slow, as in a new project.
test-slow: setup
	$(PYTEST) -m slow $(ARGS) || [ $$? = 5 ]

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The manual is the engine's, so a project gets that of the release that it pins.
docs: $(VENV)/.installed-$(if $(filter all,$(EXTRAS)),all,docs)
	$(BIN)/python -m mkdocs build --strict --config-file "$(ENGINE)/mkdocs.yml" --site-dir "$(abspath $(SITE))"

reference: $(VENV)/.installed-all
	$(BIN)/python scripts/make_reference.py

bench: $(VENV)/.installed-bench
	$(BIN)/python "$(ENGINE)/scripts/benchmarks/run.py" $(ARGS)

gpu-check: $(VENV)/.installed
	$(BIN)/python "$(ENGINE)/scripts/gpu_check.py" $(ARGS)

slurm-check: $(VENV)/.installed-all
	scripts/one_node_slurm.sh $(BIN)/python -m pytest tests/end_to_end/test_slurm.py $(ARGS)

setup: $(VENV)/.installed-$(EXTRAS)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(BIN)/python:
	@$(or $(PYTHON),false) -c '$(FITS)' || { echo "evenstep needs Python 3.10 to 3.13. Name one: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV)
