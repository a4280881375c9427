PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
FRAMEWORKS := torch tensorflow mindspore
# The extra `all`, with the smaller build of TensorFlow.
EXTRAS := torch,tensorflow-cpu,mindspore,openvino,ethos-u,compressed-tensors,report
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# A process has one backend, so the tests in tests/backend run once for each.
SUITES := $(addprefix test-,tensorflow mindspore torch numpy)
# Two jobs run at a time, in an order that keeps both cores at work to the end.
# MindSpore's comes before the others that need numba's kernels, so that those are compiled only once.
JOBS := test-tensorflow test-mindspore test-project test-torch test-numpy lint docs
# The frameworks spend much of their time in malloc, so glibc is told to keep and reuse what they free.
MALLOC := glibc.malloc.tcache_count=65535:glibc.malloc.mxfast=0:glibc.malloc.top_pad=67108864:glibc.malloc.hugetlb=1
# Thread pools that spin would slow both jobs. Without bytecode, each of some hundred processes would compile the package.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=$(MALLOC) $(BIN)/python -m pytest -q -rfEs

.PHONY: demo test test-oldest quick lint bench bench-accuracy docs frameworks test-project $(SUITES)

demo: $(READY)
	@$(BIN)/python -m multiquant demo

test: frameworks
	@$(MAKE) --no-print-directory --jobs=2 --keep-going $(SYNC) $(JOBS)

quick: $(READY)
	@$(MAKE) --no-print-directory test PYTEST_ARGS='-m "not slow"'

test-oldest:
	$(PYTHON) tests/oldest.py $(BACKENDS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(READY)
	@status=0; $(BIN)/python benchmarks/fake_quant.py || status=1; \
	for run in speed memory scaling; do \
		$(BIN)/python benchmarks/training.py $$run --json build/bench/$$run.json $(BENCH_ARGS) || status=1; \
	done; exit $$status

bench-accuracy: $(READY)
	$(BIN)/python benchmarks/accuracy.py $(BENCH_ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict

frameworks: $(READY)
	@for name in $(FRAMEWORKS); do \
		$(BIN)/python -c "from multiquant.backend_api.selection import require; require('$$name')" || exit 1; \
	done

$(SUITES): test-%: $(READY)
	MULTIQUANT_BACKEND=$* $(PYTEST) tests/backend $(PYTEST_ARGS)

test-project: $(READY)
	$(PYTEST) tests/project $(PYTEST_ARGS)

# Keeps the output of parallel suites apart, where make can.
SYNC := $(if $(filter output-sync,$(.FEATURES)),--output-sync=target)

# If the frameworks cannot all be had, each is tried alone, so that one without a build stops no other.
$(READY): pyproject.toml setup.py constraints.txt
	@echo "Setting up .venv: about 5 GB and a few minutes, the first time"
	@$(PYTHON) -m venv .venv
	@$(INSTALL) --editable ".[$(EXTRAS),dev]" || { \
		$(INSTALL) --editable ".[dev]" && for name in $(FRAMEWORKS:tensorflow=tensorflow-cpu); do \
			$(INSTALL) --editable ".[$$name]" || echo "$$name could not be installed on this platform; going on"; \
		done; }
	@touch $@
