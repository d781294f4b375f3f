PYTHON ?= python3
PIP = -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint

demo: .venv-demo/.installed
	.venv-demo/bin/whynan demo

test: .venv/.installed
	.venv/bin/pytest --numprocesses 2 --dist loadfile

test-slow: .venv/.installed
	.venv/bin/pytest -m slow

lint: .venv/.installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv-demo/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP) --editable .
	touch $@

# DeepSpeed's build looks for torch, so torch goes in first.
.venv/.installed: pyproject.toml constraints.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) --editable .
	.venv/bin/python $(PIP) --requirement requirements-dev.txt
	touch $@
