PYTHON ?= python3
# Where there is a TPU, XLA needs libtpu too.
XLA := $(shell $(PYTHON) -I tpuloop/backends/tpu.py)
# uv compiles nothing, and importing torch from source takes four times as long.
unexport PYTHONDONTWRITEBYTECODE

# The locks are constraints: setup.py says what to install, and they say which version.
TOOLS := requirements/tools.txt
DEV := requirements/dev.txt
CURRENT := requirements/current.txt

# Hold every build by pip, the tests' too, to the locked setuptools. Old pips read the first variable
# for that and new ones the second. Both are split at spaces, hence the URL.
SPACE := $(subst ,, )
export PIP_CONSTRAINT := file://$(subst $(SPACE),%20,$(CURDIR))/$(TOOLS)
export PIP_BUILD_CONSTRAINT := $(PIP_CONSTRAINT)

# uv, because pip's resolver spends many minutes on the bucket clients' pins.
INSTALL := .venv/bin/uv pip install --quiet --constraints $(DEV) --build-constraints $(TOOLS)
COMPILE := .venv/bin/uv pip compile --quiet --python .venv/bin/python --build-constraints $(TOOLS)
LOCK := $(COMPILE) --universal --python-version 3.10 --custom-compile-command "make lock"
UPGRADE ?= --upgrade

# Makes an environment, and leaves a working one as it is.
venv = $(1)/bin/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv $(1)
define install-tools
$(call venv,.venv)
.venv/bin/python -m pip install --quiet -r $(TOOLS)
endef

# Once .venv has everything, it is updated as a whole, so that its parts still fit each other.
AT_LEAST_DEMO := $(or $(wildcard .venv/installed),.venv/installed-demo)

.PHONY: demo test test-current lint bench storm hunt lock lock-check

demo: $(AT_LEAST_DEMO)
	.venv/bin/python -m tpuloop.train configs/digits.yaml $$(.venv/bin/python -c \
		"import importlib.util as u; print('device=xla train.compile=true' * bool(u.find_spec('torch_xla')))")

test: .venv/installed
	.venv/bin/python -m pytest -n 2 $(ARGS)

# The core tests on a current torch, with no torch_xla. They resume what .venv wrote on XLA.
test-current: .venv/installed .venv-current/installed
	TPULOOP_XLA_PYTHON="$(CURDIR)/.venv/bin/python" .venv-current/bin/python -m pytest -n 2 -m "core and not xla" $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv-bench/installed
	.venv-bench/bin/python benchmarks/run.py $(ARGS)

storm: .venv/installed
	.venv/bin/python tests/storm.py

# 1,000 drawn jobs. ARGS takes --device xla, --jobs N, --first SEED, and --seed SEED to show one.
hunt: .venv/installed
	.venv/bin/python tests/hunt.py $(ARGS)

# Renews every version. `make lock UPGRADE=` moves only what setup.py needs moved, and
# `make lock UPGRADE="-P ruff"` one package too. No rule has a lock as its target, so that file
# times never renew one.
lock:
	$(install-tools)
	$(LOCK) $(UPGRADE) requirements/tools.in -o $(TOOLS)
	$(LOCK) $(UPGRADE) setup.py --extra xla --extra tpu --extra dev -c $(TOOLS) -o $(DEV)
	$(LOCK) $(UPGRADE) setup.py --extra test requirements/current.in -c $(TOOLS) -o $(CURRENT)

# A constraint cannot hold a package that it does not name, so look for any that a lock lacks.
define check-lock
@needed=$$($(COMPILE) --no-header --no-annotate setup.py $(2) -c $(1)) && for pin in $$needed; do \
	cut -d " " -f 1 $(1) | grep -qxF "$$pin" || { echo "$(1) lacks $$pin: run 'make lock UPGRADE='"; exit 1; }; \
done
endef

lock-check: $(AT_LEAST_DEMO)
	$(call check-lock,$(DEV),--extra $(XLA) --extra dev)
	$(call check-lock,$(CURRENT),--extra test requirements/current.in)

# The XLA extras bring torchvision, which the demo does not use.
.venv/installed-demo: setup.py $(TOOLS) $(DEV)
	$(install-tools)
	echo torchvision | $(INSTALL) --python .venv/bin/python --excludes - -e ".[$(XLA)]" scikit-learn
	touch $@

.venv/installed: .venv/installed-demo
	$(INSTALL) --python .venv/bin/python -e ".[$(XLA),dev]"
	touch $@

# pip, so that a CPU build of torch is taken where pip is set up to find one.
.venv-current/installed: setup.py $(TOOLS) $(CURRENT)
	$(call venv,.venv-current)
	.venv-current/bin/python -m pip install --quiet -c $(CURRENT) -r requirements/current.in -e ".[test]"
	touch $@

.venv-bench/installed: $(AT_LEAST_DEMO)
	$(call venv,.venv-bench)
	$(INSTALL) --python .venv-bench/bin/python -e ".[xla]" accelerate transformers lightning
	touch $@
