PYTHON ?= python3
CORES ?= all
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run install test test-slow lint bench

# Runs the quickstart, or another study with `make STUDY=mine.yaml`.
run: $(INSTALLED)
	@$(if $(STUDY),$(BIN)/everyrank check "$(STUDY)")
	$(BIN)/snakemake --cores $(CORES) --rerun-incomplete $(if $(STUDY),--configfile "$(STUDY)")

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[quickstart,grpo,dev]'
	touch $@

$(INSTALLED)-slow: $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt --editable '.[slow-tests]'
	touch $@

test: $(INSTALLED)
	$(BIN)/pytest tests/ --numprocesses 2 --dist loadfile

test-slow: $(INSTALLED)-slow
	$(BIN)/pytest tests/ -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/exact_cost.py
	$(BIN)/python benchmarks/kill_and_resume.py
