PYTHON ?= python3
# Where there is a TPU, XLA needs libtpu too.
XLA := $(shell $(PYTHON) -I tpuloop/backends/tpu.py)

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

.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet -e ".[$(XLA),dev]"
	touch $@

.venv-current/installed: setup.py
	$(PYTHON) -m venv .venv-current
	.venv-current/bin/python -m pip install --quiet torch==2.13.0 -e ".[test]"
	touch $@

.venv-bench/installed: setup.py
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet -e ".[xla]" accelerate transformers lightning
	touch $@
