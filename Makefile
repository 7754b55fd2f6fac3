PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test lint bench docs clean

# An editable install is not compiled, and where Python may not cache bytecode that doubles start-up.
install: $(INSTALLED)
	$(BIN)/python -m compileall -q nnconvert

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	rm -rf build/demo && mkdir -p build/demo && cp fixtures/demo/model.pth build/demo
	cd build/demo && $(abspath $(BIN))/nnconvert inspect model.pth
	cd build/demo && $(abspath $(BIN))/nnconvert export --onnx
	cd build/demo && $(abspath $(BIN))/nnconvert shapes --kernel 3 --stride 2

test: install
	$(BIN)/python -m pytest -n auto

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	mkdir -p build && sed -n '/^```python/,/^```$$/{/^```/!p;}' docs/python.md > build/manual.py
	$(BIN)/mypy build/manual.py
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m tests.benchmarks.bench $(JOBS)

docs: install
	$(BIN)/python -m tests.generators.command_reference
	$(BIN)/python -m tests.generators.onnx_layers

clean:
	rm -rf $(VENV) build dist .*_cache
