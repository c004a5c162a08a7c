PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test bench

demo: .venv/.has-fitline
	mkdir -p demo
	$(BIN)/fitline example houses > demo/houses.csv
	$(BIN)/fitline fit demo/houses.csv 'log(price) ~ log(area) + age + zone' --test 0.2 --save demo/model.json --report demo/report.html
	$(BIN)/fitline predict demo/model.json demo/houses.csv -o demo/priced.csv
	$(BIN)/fitline play -o demo/playground.html

docs: .venv/.has-test
	$(BIN)/python scripts/write_reference.py > docs/reference.md
	$(BIN)/mkdocs build --strict

test: .venv/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check src tests benchmarks scripts
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile

# `make bench ONLY="fits descent"` runs some groups. BLAS picks its own kernels, and Python may cache bytecode.
bench: .venv/.has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.has-fitline: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
