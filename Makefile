PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-extras test-newest test-wheel lint parity benchmark

demo: .venv/.core
	$(BIN)/jaxppo train cartpole

test: .venv/.test
	$(BIN)/pytest -q -n 2 --dist worksteal

# gymnax holds JAX and Gymnasium back, so the extras get a venv of their own.
EXTRAS := box2d,envpool,gymnax,mujoco,playground,plots,video,wandb

test-extras: .venv-extras/.installed
	.venv-extras/bin/pytest -q -n 2 --dist worksteal tests/extras

# The newest Python that has all the dependencies, with the newest versions that pyproject.toml allows.
NEWEST ?= python3.15

test-newest: .venv-newest/.installed
	.venv-newest/bin/python -c "import sys, jax; print(sys.version, 'with JAX', jax.__version__)"
	.venv-newest/bin/pytest -q -n 2 --dist worksteal

test-wheel:
	PYTHON=$(PYTHON) .ci/wheel

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers get a venv of their own, so that the other tests prove that torch is not needed.
parity: .venv-parity/.installed
	.venv-parity/bin/pytest -q tests/parity

WHAT ?= speed

benchmark: .venv/.benchmark
	$(BIN)/python -m benchmarks.$(WHAT) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

.venv-parity/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-parity
	.venv-parity/bin/python -m pip install -q -e . pytest torch==2.13.0 stable-baselines3 datasets
	touch $@

.venv-extras/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-extras
	.venv-extras/bin/python -m pip install -q -e ".[test,$(EXTRAS)]"
	touch $@

.venv-newest/.installed: pyproject.toml
	$(NEWEST) -m venv .venv-newest
	.venv-newest/bin/python -m pip install -q -e ".[test]"
	touch $@
