PYTHON ?= python3
BIN := .venv/bin
FUZZ_SECONDS ?= 60
# These stop and start servers, which takes a third of the time of all end-to-end tests.
OUTAGES := $(patsubst %,tests/e2e/test_%.py,shards faults hold_restarts isolation undelete_faults throttling)
# The tests start hundreds of Python processes, and none should have to compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-outages test-archive test-go test-packaging test-chart test-image test-lowest test-upgrade simulate bench soak fuzz constraints

demo: .venv/.sandbox
	$(BIN)/vwgate demo

test: lint
	$(BIN)/pytest --numprocesses 4 --dist loadfile $(addprefix --ignore=,$(OUTAGES))

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-outages: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(OUTAGES)

test-archive: .venv/.dev
	$(BIN)/pytest tests/archive

test-go: .venv/.dev
	$(BIN)/pytest tests/go

test-packaging: .venv/.dev
	$(BIN)/pytest tests/packaging

test-chart: .venv/.dev
	$(BIN)/pytest tests/chart

test-image: .venv/.dev
	$(BIN)/pytest tests/image

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation.histories

test-upgrade: .venv/.dev
	$(BIN)/pytest tests/upgrade

# The unit tests, with the oldest direct dependencies that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv --clear build/lowest
	build/lowest/bin/pip install --quiet uv
	build/lowest/bin/uv pip install --quiet --python build/lowest --resolution lowest-direct --editable ".[dev]"
	build/lowest/bin/pytest --quiet --numprocesses 2 tests/unit

bench: .venv/.bench
	$(BIN)/python -m bench

soak: .venv/.bench
	$(BIN)/python -m bench.soak

fuzz: .venv/.fuzz
	for target in router selectors accept tokens status durations records archives; do \
		$(BIN)/python tests/fuzz/fuzz.py $$target build/corpus/$$target -max_total_time=$(FUZZ_SECONDS) || exit 1; \
	done

# Pins the newest versions that pyproject.toml allows.
constraints:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/pip install --quiet ".[dev,bench,fuzz]"
	build/pins/bin/pip list --format=freeze --exclude vwgate --exclude pip --exclude setuptools > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
