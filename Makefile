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

# PPO learns from random weights, and its curve is drawn beside the heuristic's line: make run ARGS="--seed 2"
# With ARGS that name another problem or folder, it is the plain script: make run ARGS="--env-id zoo"
FOLDER := runs/run__$(shell date +%Y%m%d_%H%M%S)
LINE_ONLY := --eval-episodes 0 --total-timesteps 7680 --exp-name heuristic
run: setup
ifeq ($(filter --env-id% --data% --host% --run-dir% --resume% --help,$(ARGS)),)
	$(BIN)/python ppo_lstm_factored.py --run-dir $(FOLDER)/ppo $(ARGS)
	$(BIN)/python heuristic_baseline.py $(LINE_ONLY) --run-dir $(FOLDER)/heuristic > /dev/null
	$(BIN)/python compare_runs.py $(FOLDER)/* --csv $(FOLDER)/comparison.csv --figure $(FOLDER)/curve.png > /dev/null
	@echo "The learning curve, beside the heuristic's line: $(FOLDER)/curve.png"
else
	$(BIN)/python ppo_lstm_factored.py $(ARGS)
endif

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
