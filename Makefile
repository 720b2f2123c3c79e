# Every target sets up what it needs in .venv, except the gpu- ones, which use $(PYTHON) as it is.
PYTHON ?= python3
WHEELS ?= build/wheels
BIN := .venv/bin
CXX_FILES := $(shell find benchmarks csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build demo test test-reference test-emulated test-sanitized test-huge sweep fuzz
.PHONY: bench bench-engines bench-generation gpu-wheels gpu-check gpu-tune lint format wheel clean
.PHONY: llama-cpp test-runtimes

# With no compiler for pip, the extension is built once, by the next rule.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	CXX=false $(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

.venv/built: .venv/installed setup.py $(filter csrc/%,$(CXX_FILES))
	TORCHSPARSE_EXT_BUILD_DIR=build/ninja $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

build: .venv/built

demo: build
	$(BIN)/python examples/digits.py

# One thread a worker: the tests that need more ask for them.
test: build
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 \
		--dist loadgroup $(ARGS)

test-reference:
	TORCHSPARSE_EXT_BACKEND=reference $(MAKE) test

EMULATED ?= neon neondot avx512 avx512vnni avxvnni amx
test-emulated: build
	for build in $(EMULATED); do \
		$(BIN)/python -m pytest -q -p tests.emulation.plugin --emulate $$build -k native \
			tests/ops tests/fusion/test_kernels.py || exit; \
	done

# The package is built again in a folder of its own, which the tests import first. Python itself is
# not instrumented, so the runtime is preloaded, with the C++ library whose `throw` it intercepts.
SANITIZED := build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# Inline checks, and those of every pointer, make the unrolled kernels several times slower to compile.
CHEAPLY := -O1 -g1 --param asan-instrumentation-with-call-threshold=0 \
	-fno-sanitize=null,pointer-overflow,object-size,vptr -fno-sanitize-address-use-after-scope
SANITIZED_TESTS ?= tests/ops tests/fusion tests/checkpoint tests/release \
	$(addprefix tests/hardening/test_,properties.py damaged_files.py concurrency.py)
test-sanitized: .venv/installed
	CXXFLAGS="$(SANITIZERS) $(CHEAPLY)" LDFLAGS="$(SANITIZERS)" TORCHSPARSE_EXT_CUDA=0 \
		TORCHSPARSE_EXT_BUILD_DIR=$(SANITIZED)/ninja \
		$(BIN)/python setup.py --quiet build --build-lib $(SANITIZED)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 OMP_NUM_THREADS=1 \
		$(BIN)/pytest --quiet --capture=sys -o pythonpath="$(SANITIZED) ." \
		-m "not gpu" -k "not reference or native" $(SANITIZED_TESTS) tests/backends/test_extension.py $(ARGS)

test-huge: build
	$(BIN)/pytest --quiet --huge tests/hardening/test_huge.py $(ARGS)

sweep: build
	$(BIN)/python -m tests.sweep $(ARGS)

fuzz: build
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 \
		--hypothesis-profile fuzz -m hypothesis tests/hardening/test_damaged_*.py $(ARGS)

bench: build
	$(BIN)/pip install --quiet -c constraints.txt matplotlib onnx onnxruntime
	$(BIN)/python -m benchmarks $(ARGS)

bench-engines: build
	$(BIN)/pip install --quiet --no-deps -r benchmarks/engine_requirements.txt
	$(BIN)/python -m benchmarks benchmarks/bench_engines.py benchmarks/bench_convolutions.py $(ARGS)

# llama.cpp is compiled for this processor, so neither a ready wheel nor a cached one will do.
LLAMA_CMAKE := -DLLAVA_BUILD=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/benchmarks/llama_library_only.cmake
llama-cpp: build
	CMAKE_ARGS="$(LLAMA_CMAKE)" $(BIN)/pip install --quiet --no-cache-dir -c constraints.txt \
		--no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf==0.19.0

bench-generation: llama-cpp
	$(BIN)/python -m benchmarks benchmarks/bench_generation.py $(ARGS)

test-runtimes: llama-cpp
	$(BIN)/pip install --quiet --no-deps -r benchmarks/engine_requirements.txt
	$(BIN)/pytest --quiet --runtimes tests/exporting/runtimes $(ARGS)

# For the GPU machine, which may have no network: Linux on x86-64, with Python 3.12.
DOWNLOAD = $(PYTHON) -m pip download --quiet --only-binary :all: --python-version 3.12 \
	--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest $(WHEELS)
gpu-wheels:
	$(DOWNLOAD) --requirement tools/gpu_requirements.txt
	$(DOWNLOAD) --no-deps accelerate

gpu-check:
	$(PYTHON) -m tools.gpu_check --wheels $(WHEELS) $(ARGS)

gpu-tune:
	$(PYTHON) -m tools.gpu_tune $(ARGS)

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
