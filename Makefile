PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[demo,xgboost,dev,docs]"
	touch $@

demo: install
	$(BIN)/monai-conformal demo
	@echo "\nTo run those commands, first enter: source $(BIN)/activate"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

docs: install
	rm -rf site && mkdir site
	$(BIN)/typer monai_conformal.cli utils docs --name monai-conformal --output site/commands.md
	$(BIN)/sphinx-build --fail-on-warning --quiet --conf-dir docs . site/html
	@echo "Open site/html/index.html"

bench: install .venv-peers/installed
	$(BIN)/python -m scripts.bench $(ONLY)

.venv-peers/installed: scripts/bench/peers.txt scripts/bench/peers-base.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --requirement scripts/bench/peers-base.txt
	.venv-peers/bin/python -m pip install --no-deps --requirement scripts/bench/peers.txt
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
