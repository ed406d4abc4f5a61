PYTHON ?= python3
BIN := .venv/bin
FUZZ_SECONDS ?= 60
# The tests that stop and start servers, load them, or follow the manual.
OUTAGES := $(patsubst %,tests/e2e/test_%.py,shards faults etcd_restore hold_restarts undelete_faults mass_undelete \
	throttling manual standin isolation guard_plans) $(patsubst %,tests/archive/test_%.py,drill failures)
# The slowest of the others. With these, `make test` would take more than ten minutes.
SLOW := $(patsubst %,tests/e2e/test_%.py,claims early_ends history history_commands hold_accidents \
	policies retention_tampering sign_in cli protocols)
# The tests start hundreds of Python processes, and none should have to compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-slow test-outages test-http2 test-archive test-go test-packaging test-chart test-image test-lowest test-builds test-upgrade emulators simulate bench soak fuzz constraints

demo: .venv/.sandbox
	$(BIN)/vwgate demo

test: lint
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(addprefix --ignore=,$(OUTAGES) $(SLOW))

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One run with four workers: on a busier machine watches end late, and the gateway answers 503.
test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder $(addprefix --ignore=,$(OUTAGES)) \
		-k "not with-the-released-policies" tests/upgrade tests/archive $(SLOW)

test-outages: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(OUTAGES) tests/upgrade/test_from_2b9f45a.py -k "not without-policies"

# kubectl, client-go and the front-proxy choose HTTP/2 in every test. Here the tests' own clients do too.
test-http2: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile --http2 \
		$(patsubst %,tests/e2e/test_%.py,content identity listing relay releasing watching)

test-archive: .venv/.dev
	$(BIN)/pytest tests/archive

# What depends on how the project is built and installed. With these, CI would take half an hour.
test-builds: test-packaging test-lowest test-image test-go

test-go: .venv/.dev
	$(BIN)/pytest tests/go

test-packaging: .venv/.dev
	$(BIN)/pytest tests/packaging

test-chart: .venv/.dev
	$(BIN)/pytest tests/chart

test-image: .venv/.dev
	$(BIN)/pytest tests/image

emulators: .venv/.dev
	npm install --silent --ignore-scripts --prefix build/emulators azurite@3.37.0
	$(BIN)/pytest tests/emulators

simulate: .venv/.dev
	$(BIN)/python -m tests.simulation.histories

test-upgrade: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile tests/upgrade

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
	targets=$$($(BIN)/python -m tests.fuzz.fuzz) && for target in $$targets; do \
		$(BIN)/python -m tests.fuzz.fuzz $$target build/corpus/$$target -max_total_time=$(FUZZ_SECONDS) || exit 1; \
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
