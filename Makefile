PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

NATIVE := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
INSTALL := -m pip install --quiet --disable-pip-version-check

.PHONY: run test lint format

run: .venv/installed
	.venv/bin/braid chat "$(MODEL)" --prompt "$(PROMPT)" --temperature 0 --max-tokens 200

test: .venv/installed-dev
	.venv/bin/pytest

lint: .venv/installed-dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE))

format: .venv/installed-dev
	.venv/bin/ruff check --fix-only
	.venv/bin/ruff format
	.venv/bin/clang-format -i $(filter csrc/%,$(NATIVE))

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(NATIVE) | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable .
	touch $@

.venv/installed-dev: $(NATIVE) | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable ".[dev]"
	touch $@ .venv/installed
