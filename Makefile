PYTHON ?= python3
CORES ?= all
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run install test test-slow test-long lint bench docs

# Runs the quickstart, or another study with `make STUDY=mine.yaml`.
run: $(INSTALLED)
	@$(if $(STUDY),$(BIN)/everyrank check "$(STUDY)")
	@$(BIN)/snakemake --cores $(CORES) --quiet rules progress host $(if $(STUDY),--configfile "$(STUDY)")

install: $(INSTALLED)

# pip compiles no editable source, which costs each job a second where Python may not cache it.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[quickstart,grpo,dev]'
	$(BIN)/python -m compileall -q src
	touch $@

# Adds one of pyproject.toml's extras.
$(INSTALLED)-%: $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@

test: $(INSTALLED)
	$(BIN)/pytest tests/ --numprocesses 2 --dist loadgroup

test-slow: $(INSTALLED)-slow-tests
	$(BIN)/pytest tests/ -m 'slow and not long' --numprocesses 2 --dist loadgroup

test-long: $(INSTALLED)-slow-tests
	$(BIN)/pytest tests/ -m long --numprocesses 2 --dist loadgroup

# Builds the manual in site/, and fails on a dead link.
docs: $(INSTALLED)
	$(BIN)/mkdocs build

lint: $(INSTALLED) docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/snakefmt --check Snakefile workflow examples
	$(BIN)/python .ci/lint_workflow.py

# Takes options, as in `make bench ARGS="cnn audit --repeats 5"`.
bench: $(INSTALLED)-bench
	$(BIN)/python benchmarks/speed.py $(ARGS)
