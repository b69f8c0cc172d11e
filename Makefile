# Each target sets up .venv first. To use an environment that has the dev extra already: make test BIN=path/to/bin
PYTHON ?= python3
BIN ?= .venv/bin
SETUP := $(if $(filter .venv/bin,$(BIN)),.venv/installed)

.PHONY: demo bench test test-gpu memcheck racecheck lint cross-compile docs

demo: $(SETUP)
	$(BIN)/python examples/demo.py

bench: $(SETUP)
	$(BIN)/python -m ridgeline info
	$(BIN)/python -m ridgeline bench --quick

test: $(SETUP)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "not cross_compile and not gpu"

# With ARCH=80, 86, 89, 100 or 120, a Hopper GPU plays that one.
test-gpu: $(SETUP)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m gpu $(if $(ARCH),--arch $(ARCH))

# Without PyTorch's caching allocator, each tensor's own end is what the sanitizer sees.
memcheck racecheck: $(SETUP)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $@ --error-exitcode 1 --target-processes all \
		--report-api-errors no --kernel-name kns=ridgeline_ \
		$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m gpu tests/ops/test_every_route.py

lint: $(SETUP)
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/python -m mypy

cross-compile: $(SETUP)
	$(BIN)/python -m pytest -q -n auto -m cross_compile tests/ops/test_cross_compile.py tests/ops/nvfp4/test_fp4_hardware.py

docs: $(SETUP)
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --no-compile --editable ".[dev,mlx]" || \
		{ echo "Trying without MLX, whose tests will then be skipped"; .venv/bin/python -m pip install --no-compile --editable ".[dev]"; }
	touch $@
