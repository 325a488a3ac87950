PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
SOURCE_DIRECTORIES := app spec mechanisms accounting reference runtime datasets models federation releases deployment \
	graph validation tests
VERSION_CHECK := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null
DEMO := demo/run-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-slow lint docs wheel-check core-wheel mutation bench lock install install-all environment

demo: install
	$(BIN)/dpxfin train --out $(DEMO)
	$(BIN)/dpxfin verify $(DEMO)/release
	$(BIN)/dpxfin simulate --rows 1000 --out $(DEMO)/new.csv
	$(BIN)/dpxfin score $(DEMO) $(DEMO)/new.csv --out $(DEMO)/scores.csv

test: install-all
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

test-slow: install-all
	$(BIN)/pytest -q -m slow tests

lint: install-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p dpxfin
	$(BIN)/lint-imports

# mkdocs.yml makes every warning an error. With --quiet, MkDocs would not count them.
docs: install-all
	$(BIN)/mkdocs build

wheel-check: install-all core-wheel
	bash .ci/wheel

core-wheel: environment
	rm -f dist/dpxfin_core-*.whl
	$(BIN)/uv build -q --wheel --python $(BIN)/python --out-dir dist packaging/core

# Resumes from .mutation_cache/. It is too slow for CI.
mutation: install-all
	for target in mechanisms accounting rounds; do OMP_NUM_THREADS=1 $(BIN)/python .ci/mutation.py $$target || exit; done

bench: install-all
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/kernel.py --threads 1
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/deployment.py
	$(BIN)/python benchmarks/samplers.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/accountants.py
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/bootstrap.py speed

# Pins every library to the latest release that the others allow.
lock: environment
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --upgrade --prerelease disallow --no-annotate \
		--python $(BIN)/python --custom-compile-command 'make lock' -o requirements.lock

install-all: EXTRAS := --all-extras

# A strict editable install links each file, so it is redone whenever the list of files changes.
install install-all: environment
	$(INSTALL) -c requirements.lock -r pyproject.toml $(EXTRAS)
	@find $(SOURCE_DIRECTORIES) -type f ! -name '*.pyc' | sort | cat - pyproject.toml > .venv/.files.new
	@cmp -s .venv/.files.new .venv/.files && [ -d build ] || { \
		$(INSTALL) --no-deps --reinstall -e . --config-settings editable_mode=strict && \
		$(BIN)/python -m compileall -q build && cp .venv/.files.new .venv/.files; }

# Creates .venv, or replaces one that another Python version built.
environment:
	@$(BIN)/python $(VERSION_CHECK) || { \
		$(PYTHON) $(VERSION_CHECK) || { \
			echo "dpxfin needs $(PYTHON) on PATH: get it from python.org, or run 'uv python install $(PYTHON_VERSION)'." >&2; \
			exit 1; }; \
		$(PYTHON) -m venv --clear .venv; }
	@[ -x $(BIN)/uv ] || $(BIN)/python -m pip install -q -c requirements.lock uv
