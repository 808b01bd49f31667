PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: train test test-quick test-seeds lint resolve

train: .venv/.installed
	$(BIN)/python train.py --algo ppo_mask --env Taxi-v4 -params n_envs:4

test: .venv/.installed-dev .venv/old-gym
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-quick: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-seeds: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --n-seeds 10 $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

resolve: .venv/.installed-uv
	UV=$(BIN)/uv .ci/resolve

.venv/.installed-uv: .venv/.installed constraints.txt
	$(INSTALL) uv
	touch $@

# torch goes first and alone, so that TORCH_INDEX can choose its build.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) $$(grep '^torch==' constraints.txt)
	$(INSTALL) -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) -e '.[dev]'
	$(INSTALL) --no-deps job-shop-lib ortools immutabledict  # For examples/. Their pins would hold others back.
	touch $@

# Apart from the rest, since SB3 imports it wherever it can, and warns.
.venv/old-gym: | .venv/.installed
	$(INSTALL) --no-deps --target $@ gym==0.26.2
