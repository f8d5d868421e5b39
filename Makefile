PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: run test bench docs install

run: install
	@.venv/bin/dvc repro
	@echo 'To use dvc, mlflow and vlgraft in this shell: source .venv/bin/activate'

test: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/pytest --numprocesses 2 --dist loadfile

# With no CASES, those that suit this machine. `make bench CASES=--list` shows them all.
bench: install
	.venv/bin/python -m benchmarks.training $(CASES)

docs: install
	.venv/bin/python docs/settings.py

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Its other dependencies serve other models, and one of them would need another build of torch.
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --no-deps lmms-eval
	@touch $@
