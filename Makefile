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

# PPO learns the stream from random weights, beside its two baselines: make run ARGS="--seed 2"
# With ARGS that name another problem or folder, it is the plain script: make run ARGS="--env-id zoo"
PLAIN := --env-id% --data% --host% --slots% --export% --controls --max-% --num-workers% --record% --reward-mode% \
	--init-from% --eval-% --epochs% --rent% --compute-rent% --run-dir% --resume% --help
run: setup
ifeq ($(filter $(PLAIN),$(ARGS)),)
	$(BIN)/python compare_runs.py "ppo_lstm_factored.py --exp-name ppo $(ARGS)" \
		"heuristic_baseline.py --exp-name heuristic" "heuristic_baseline.py --policy schedule --exp-name plan" \
		--seeds 1 --reference heuristic --csv runs/comparison.csv --figure runs/comparison.png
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
	$(PYTHON) ppo_lstm_factored.py $(if $(filter cpu,$(DEVICE)),--no-cuda) --total-timesteps 20480
	$(BENCHMARK)
	$(BENCHMARK) --case large-batch

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
