# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test test-reference bench lint format wheel clean

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	TORCHSPARSE_EXT_BUILD_DIR=build/ninja $(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/built

.venv/built: .venv/installed setup.py $(filter csrc/%,$(CXX_FILES))
	TORCHSPARSE_EXT_BUILD_DIR=build/ninja $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

build: .venv/built

demo: build
	$(BIN)/python examples/digits.py

# One thread a worker: the tests that need more ask for them.
test: build
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 $(ARGS)

test-reference:
	TORCHSPARSE_EXT_BACKEND=reference $(MAKE) test

bench: build
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

wheel: .venv/installed
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

clean:
	rm -rf .venv build dist torchsparse_ext/*.so *.egg-info
