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

# Pass flags through ARGS, as in: make run ARGS="--env-id fashion-mnist"
run: setup
	$(BIN)/python ppo_lstm_factored.py $(ARGS)

demo: DEMO := runs/demo-$(shell date +%s)
demo: setup
	$(BIN)/python ppo_lstm_factored.py --eval-only shapes --eval-episodes 12 --exp-name pretrained --run-dir $(DEMO)/pretrained
	$(BIN)/python heuristic_baseline.py --eval-episodes 12 --exp-name heuristic --run-dir $(DEMO)/heuristic
	$(BIN)/python compare_runs.py $(DEMO)/pretrained $(DEMO)/heuristic --reference heuristic \
		--csv $(DEMO)/comparison.csv --figure $(DEMO)/timeline.png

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
