PYTHON ?= python3
EXTRAS ?= compute,dev
BIN := .venv/bin
STAMP := .venv/installed-$(EXTRAS)

# uv applies the override in pyproject.toml that spares a compiler, but reads none of pip's settings.
UV_FLAGS := --python .venv --constraint constraints.txt --compile-bytecode \
	$(addprefix --find-links ,$(PIP_FIND_LINKS)) $(addprefix --default-index ,$(PIP_INDEX_URL))

.PHONY: install demo test test-slow lint

install: $(STAMP)

$(STAMP): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; try make PYTHON=python3.11")'
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install --quiet uv; }
	$(BIN)/uv pip install --quiet $(UV_FLAGS) --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@touch $@

demo: install
	$(BIN)/intellect-sim run demo $(ARGS)

test: install
	$(BIN)/pytest -m 'not slow' $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
