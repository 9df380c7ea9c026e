PYTHON ?= python3
DEVICE ?= cuda
MINUTES ?= 10
BIN := .venv/bin

.PHONY: install demo test lint wheel gpu

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[all,dev]"
	touch $@

demo: install
	$(BIN)/stoker demo

# Hundreds of processes import this code, and PYTHONDONTWRITEBYTECODE would have each compile it again.
test: install
	$(BIN)/python -m compileall -q src tests benchmarks
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: install
	.ci/wheel

# Installs nothing, as a rented machine has its own torch. It uses PYTHON if that is given, else .venv if there is one.
gpu:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) -m benchmarks.gpu \
		--device $(DEVICE) --minutes $(MINUTES)
