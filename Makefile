PYTHON ?= python3
# With `no`, Python compiles each installed module when it is first imported.
PRECOMPILE ?= yes
BIN := .venv/bin
READY := .venv/.ready
OLDEST_RAY := .venv/oldest-ray
# Tests run side by side, and start hundreds of processes that should not each compile the source.
FOR_TESTS := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=

.PHONY: train test quick lint install check-python

train: $(READY)
	$(BIN)/volery train sac --env Pendulum-v1

test: $(READY) $(OLDEST_RAY)
	$(FOR_TESTS) $(BIN)/pytest -n 3 --dist worksteal --durations 20

quick: $(READY)
	$(FOR_TESTS) $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy deploy/entrypoint.py deploy/grafana/dashboard.py
	$(BIN)/lint-imports

install: $(READY)

check-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Volery needs Python 3.11 or later, and $(PYTHON) is not that. Try: make PYTHON=python3.12" >&2; exit 1; }

$(READY): pyproject.toml constraints.txt | check-python
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
ifeq ($(PRECOMPILE),yes)
	@# On every core, where pip would use one. Some packages ship files for a newer Python, which is no fault.
	@$(BIN)/python -m compileall -qq -j 0 .venv/lib 2>/dev/null || true
endif
	touch $@

# Beside the installed Ray, for the tests of the oldest release that Volery supports.
$(OLDEST_RAY): | $(READY)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ ray==2.53.0
