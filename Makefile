PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup run demo test lint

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

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
