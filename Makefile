PYTHON ?= python3
# The newest Python that has all the dependencies.
NEWEST ?= python3.15
BIN := .venv/bin
PARALLEL := -q -n 2 --dist worksteal

# Python compiles the few modules that are imported, once. pip would compile them all.
unexport PYTHONDONTWRITEBYTECODE

# Installs into the target's venv. With INSTALLER=uv that takes seconds, and venvs share their files.
INSTALLER ?= pip
INSTALL = $(install-with-$(INSTALLER))
install-with-pip = $(@D)/bin/python -m pip install -q --no-compile
install-with-uv = .venv-uv/bin/uv pip install -q --python $(@D)/bin/python \
	$(addprefix --find-links ,$(PIP_FIND_LINKS))
TOOLS := $(if $(filter uv,$(INSTALLER)),.venv-uv/.installed)

.PHONY: demo docs lint parity benchmark
.PHONY: test test-gpu test-gpu-compile test-extras test-newest test-lowest test-wheel

demo: .venv/.core
	$(BIN)/jaxppo train cartpole

test: .venv/.test
	$(BIN)/pytest $(PARALLEL)

# The same tests on one NVIDIA card. With the platforms named, JAX does not fall back to the CPU.
test-gpu: .venv-gpu/.installed
	JAX_PLATFORMS=cuda,cpu CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} \
		.venv-gpu/bin/pytest $(PARALLEL) -rfEs

# XLA's GPU compiler needs no card. It has a folder of its own, so that no other test sees it.
test-gpu-compile: export PYTHONPATH := $(CURDIR)/.venv-gpu-compiler
test-gpu-compile: export JAX_PLATFORMS := cpu
# JAX cannot read a GPU's program back without a card.
test-gpu-compile: export JAX_ENABLE_COMPILATION_CACHE := false
test-gpu-compile: .venv/.gpu-compiler
	$(BIN)/python -c "import jax_plugins.xla_cuda13"
	$(BIN)/pytest $(PARALLEL) tests/gpu_compile

# gymnax holds JAX and Gymnasium back, so the extras get a venv of their own.
EXTRAS := atari,box2d,craftax,envpool,gymnax,jaxmarl,minigrid,mujoco
EXTRAS := $(EXTRAS),pettingzoo,pgx,playground,plots,video,wandb

test-extras: .venv-extras/.installed
	.venv-extras/bin/pytest $(PARALLEL) tests/extras

# The newest versions that pyproject.toml allows compile three times as slowly, so they get the tests
# that touch each dependency and each kind of run. `make test-newest TESTS=tests` runs them all.
TESTS ?= @tests/newest.txt

test-newest: .venv-newest/.installed
	.venv-newest/bin/python -c "import sys, jax; print(sys.version, 'with JAX', jax.__version__)"
	.venv-newest/bin/pytest $(PARALLEL) $(TESTS)

# The lowest versions that pyproject.toml allows, with PyTorch as the peer.
test-lowest: .venv-lowest/.installed
	$(MAKE) accelerator PYTHON=.venv-lowest/bin/python

test-wheel: .venv-uv/.installed
	PYTHON=$(PYTHON) .ci/wheel

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	$(BIN)/sphinx-build -q -E --fail-on-warning docs build/site
	@echo "Open build/site/index.html"

# The peers get a venv of their own, so that the other tests prove that torch is not needed.
# rsl_rl gets another: it brings torchvision, beside which a CPU build of torch breaks transformers.
parity: .venv-parity/.installed .venv-simulator/.installed
	.venv-parity/bin/pytest -q tests/parity --ignore tests/parity/test_rsl_rl.py
	.venv-simulator/bin/pytest -q tests/parity/test_rsl_rl.py

WHAT ?= speed

benchmark: .venv/.benchmark
	$(BIN)/python -m benchmarks.$(WHAT) $(ARGS)

# Installs nothing if PYTHON or the venv has the dependencies: a GPU's image may have no network.
.PHONY: accelerator
OWN := $(if $(wildcard /dev/nvidia[0-9]* /dev/dxg),.venv-accelerator/.installed,.venv/.core)
if-ready = $(shell $(1) -m benchmarks.accelerator.needs && echo $(1))
ifneq ($(filter accelerator,$(MAKECMDGOALS)),)
READY := $(or $(call if-ready,$(PYTHON)),$(foreach p,$(wildcard $(dir $(OWN))bin/python),$(call if-ready,$(p))))
endif

accelerator: $(if $(READY),,$(OWN))
	$(or $(READY),$(dir $(OWN))bin/python) -m benchmarks.accelerator $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml | $(BIN)/python $(TOOLS)
	$(INSTALL) -e .
	touch $@

.venv/.%: pyproject.toml | $(BIN)/python $(TOOLS)
	$(INSTALL) -e ".[$*]"
	touch $@

# Without their dependencies, which are the libraries that only a card needs.
.venv/.gpu-compiler: .venv/.test Makefile
	rm -rf .venv-gpu-compiler
	version=$$($(BIN)/python -c "import jaxlib.version as v; print(v.__version__)") && \
	$(INSTALL) --no-deps --target .venv-gpu-compiler \
		jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version \
		nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-runtime
	touch $@

.venv-uv/.installed:
	$(PYTHON) -m venv $(@D)
	$(install-with-pip) uv
	touch $@

.venv-gpu/.installed: pyproject.toml | $(TOOLS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) -e ".[test,cuda]"
	touch $@

# The peers stay out of the tests' venv. One that cannot be installed is only left out of the report.
# A later gymnax would hold JAX back.
.venv-accelerator/.installed: pyproject.toml | $(TOOLS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) -e ".[atari,cuda,mujoco]" torch==2.13.0 stable-baselines3 trl || \
		$(INSTALL) -e ".[cuda]"
	-$(INSTALL) rejax gymnax==0.0.9
	-$(INSTALL) rsl-rl-lib torch==2.13.0
	touch $@

.venv-parity/.installed: pyproject.toml | $(TOOLS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) -e . pytest torch==2.13.0 stable-baselines3 datasets peft trl math-verify
	touch $@

.venv-simulator/.installed: pyproject.toml | $(TOOLS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) -e . pytest torch==2.13.0 mjlab
	touch $@

.venv-extras/.installed: pyproject.toml | $(TOOLS)
	$(PYTHON) -m venv $(@D)
	$(INSTALL) -e ".[test,$(EXTRAS)]" hydra-core optuna
	touch $@

.venv-newest/.installed: pyproject.toml | $(TOOLS)
	$(NEWEST) -m venv $(@D)
	$(INSTALL) -e ".[test]"
	touch $@

.venv-lowest/.installed: pyproject.toml | .venv-uv/.installed
	$(PYTHON) -m venv $(@D)
	$(install-with-uv) --resolution lowest-direct -e . torch==2.13.0
	touch $@
