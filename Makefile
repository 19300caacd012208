PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
BIN := $(VENV)/bin

.PHONY: setup run demo test lint gpu-check

setup: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

# With no ARGS, PPO trains on the zoo from the shipped clone. With them it is the plain script, as in:
# make run ARGS="--env-id fashion-mnist"
run: ARGS ?= --env-id zoo --init-from zoo-clone --no-critic --reward-mode sparse --num-envs 48 --total-timesteps 2304 \
	--learning-rate 0.0002 --ent-coef 0 --clip-coef 0.2 --target-kl 0.01 --update-epochs 2 --seed 201 --eval-episodes 96
run: setup
	$(BIN)/python ppo_lstm_factored.py $(ARGS)

demo: setup
	$(BIN)/python benchmarks/demo.py $(ARGS)

test: setup
	$(BIN)/python -m pytest -n 2 $(ARGS)

# It installs and downloads nothing: PYTHON must have the requirements and pytest. DEVICE=cpu rehearses it.
gpu-check: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check: BENCHMARK := $(PYTHON) benchmarks/throughput.py --quick $(if $(filter cpu,$(DEVICE)),--no-cuda)
gpu-check:
	$(PYTHON) -m pytest -o addopts= tests/test_gpu.py --device $(DEVICE)
	$(BENCHMARK)
	$(BENCHMARK) --case large-batch

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
