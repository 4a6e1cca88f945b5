PYTHON ?= python3
# Where there is a TPU, XLA needs libtpu too.
XLA := $(shell $(PYTHON) -I tpuloop/backends/tpu.py)
# uv compiles nothing, and importing torch from source takes four times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-current lint bench storm

demo: .venv/installed
	.venv/bin/python -m tpuloop.train configs/digits.yaml $$(.venv/bin/python -c \
		"import importlib.util as u; print('device=xla train.compile=true' * bool(u.find_spec('torch_xla')))")

test: .venv/installed
	.venv/bin/python -m pytest -n 2 $(ARGS)

# The core tests on a current torch, with no torch_xla. They resume what .venv wrote on XLA.
test-current: .venv/installed .venv-current/installed
	TPULOOP_XLA_PYTHON=$(CURDIR)/.venv/bin/python .venv-current/bin/python -m pytest -n 2 -m "core and not xla" $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/run.py $(ARGS)

storm: .venv/installed
	.venv/bin/python tests/storm.py

# uv, because pip's resolver spends many minutes on the bucket clients' pins.
.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet uv
	.venv/bin/uv pip install --quiet --python .venv/bin/python -e ".[$(XLA),dev]"
	touch $@

.venv-current/installed: setup.py
	$(PYTHON) -m venv .venv-current
	.venv-current/bin/python -m pip install --quiet torch==2.13.0 -e ".[test]"
	touch $@

.venv-bench/installed: .venv/installed
	$(PYTHON) -m venv .venv-bench
	.venv/bin/uv pip install --quiet --python .venv-bench/bin/python -e ".[xla]" accelerate transformers lightning
	touch $@
