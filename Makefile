PYTHON ?= python3
# Remembered, so that no later install falls back to PyPI's CUDA build. `TORCH_INDEX=` forgets it.
TORCH_INDEX ?= $(shell cat .venv/torch-index 2>/dev/null)
# Expanded now, because recreating .venv deletes that file.
TORCH_INDEX := $(TORCH_INDEX)
BIN := .venv/bin
PYTHON_VERSION := $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
VERSIONED_PIP := $(BIN)/pip$(PYTHON_VERSION)
SAVE_TORCH_INDEX := echo '$(TORCH_INDEX)' > .venv/torch-index
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

define install-torch
@$(SAVE_TORCH_INDEX)
$(if $(TORCH_INDEX),$(INSTALL) --index-url '$(TORCH_INDEX)' --no-deps torch)
endef

.PHONY: demo test

demo: .venv/has-app
	$(BIN)/randombody demo

test: .venv/has-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH="$(CURDIR)/tests/startup" $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# venv writes this file last, so it is missing if .venv is incomplete or has another Python version.
$(VERSIONED_PIP):
	@$(PYTHON) -c 'import sys; sys.exit("randombody needs Python 3.12 or later: make PYTHON=python3.15" if sys.version_info < (3, 12) else 0)'
	$(PYTHON) -m venv --clear .venv || { $(SAVE_TORCH_INDEX); exit 1; }

.venv/has-app: pyproject.toml constraints.txt $(VERSIONED_PIP)
	$(install-torch)
	$(INSTALL) --editable .
	touch $@

.venv/has-tests: pyproject.toml constraints.txt $(VERSIONED_PIP)
	$(install-torch)
	$(INSTALL) --editable '.[test]'
	touch $@ .venv/has-app
