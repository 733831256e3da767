PYTHON ?= python3
# The torch requirement to install, such as TORCH=torch==2.13.0.
TORCH ?= torch
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/distkge train demo --out runs/demo --workers 2 --device cpu
	$(BIN)/distkge eval runs/demo
	$(BIN)/distkge export runs/demo --out exports/demo

test: .venv/installed-dev
	$(BIN)/python -m compileall -q distkge
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(TORCH)' -e .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install -q '$(TORCH)' -e '.[dev]'
	touch $@
