PYTHON ?= python3
# Where there is a TPU, XLA needs libtpu too.
XLA := $(shell $(PYTHON) -I tpuloop/backends/tpu.py)
# uv compiles nothing, and importing torch from source takes four times as long.
unexport PYTHONDONTWRITEBYTECODE

# The locks are constraints: setup.py says what to install, and they say which version.
TOOLS := requirements/tools.txt
DEV := requirements/dev.txt
XLA28 := requirements/xla28.txt
TORCHTPU := requirements/torchtpu.txt
TORCHTPU_NEEDS := --extra torchtpu --extra test requirements/torchtpu.in --excludes requirements/torchtpu.excludes

# Hold every build by pip, the tests' too, to the locked setuptools. Old pips read the first variable
# for that and new ones the second. Both are split at spaces, hence the URL.
SPACE := $(subst ,, )
export PIP_CONSTRAINT := file://$(subst $(SPACE),%20,$(CURDIR))/$(TOOLS)
export PIP_BUILD_CONSTRAINT := $(PIP_CONSTRAINT)

# uv, because pip's resolver spends many minutes on the bucket clients' pins.
INSTALL := .venv/bin/uv pip install --quiet --build-constraints $(TOOLS)
COMPILE := .venv/bin/uv pip compile --quiet --python .venv/bin/python --build-constraints $(TOOLS)
LOCK := $(COMPILE) --universal --custom-compile-command "make lock"
UPGRADE ?= --upgrade

# Makes an environment, and leaves a working one as it is.
venv = $(1)/bin/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv $(1)
define install-tools
$(call venv,.venv)
.venv/bin/python -m pip install --quiet -r $(TOOLS)
endef

# Once .venv has everything, it is updated as a whole, so that its parts still fit each other.
AT_LEAST_DEMO := $(or $(wildcard .venv/installed),.venv/installed-demo)

.PHONY: demo test test-xla28 test-torchtpu lint size bench storm hunt recipes lock lock-check

demo: $(AT_LEAST_DEMO)
	.venv/bin/python -m tpuloop.train configs/digits.yaml $$(.venv/bin/python -c \
		"import importlib.util as u; print('device=xla' * bool(u.find_spec('torch_xla')))")

test: .venv/installed
	.venv/bin/python -m pytest -n 2 $(ARGS)

# The tests that tell most about Kaggle's release. ARGS="-m xla" runs all for XLA.
test-xla28: .venv-xla28/installed
	.venv-xla28/bin/python -m pytest -n 2 $(or $(ARGS),@tests/xla28.txt)

# The core tests and TorchTPU's own, on Colab's Python and releases. They resume what .venv wrote on XLA.
test-torchtpu: .venv/installed .venv-torchtpu/installed
	TPULOOP_REQUIRE_TORCHTPU=1 TPULOOP_XLA_PYTHON="$(CURDIR)/.venv/bin/python" \
		.venv-torchtpu/bin/python -m pytest -n 2 -m "(core or torchtpu) and not xla" $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

size: $(AT_LEAST_DEMO)
	.venv/bin/python benchmarks/size.py $(ARGS)

bench: .venv-bench/installed .venv-torchtpu/installed
	TPULOOP_TORCHTPU_PYTHON="$(CURDIR)/.venv-torchtpu/bin/python" .venv-bench/bin/python benchmarks/run.py $(ARGS)

# ARGS picks from cpu, xla, "2 ranks" and pretrain.
storm: .venv/installed
	.venv/bin/python tests/storm.py $(ARGS)

# 1,000 drawn jobs. ARGS takes --device xla, --jobs N, --first SEED, and --seed SEED to show one.
hunt: .venv/installed
	.venv/bin/python tests/hunt.py $(ARGS)

# ARGS is the path of JobSet's definition, which is in config/components/crd/bases of its repository.
# It needs sbatch too, as from Debian's slurm-client.
recipes: .venv-recipes/installed
	.venv-recipes/bin/python tests/recipes.py $(ARGS)

# The `tpu` extra is left out: setup.py pins its libtpu, and no check needs that.
# Renews every version. `make lock UPGRADE=` moves only what setup.py needs moved, and
# `make lock UPGRADE="-P ruff"` one package too. No rule has a lock as its target, so that file
# times never renew one.
lock:
	$(install-tools)
	$(LOCK) $(UPGRADE) --python-version 3.10 requirements/tools.in -o $(TOOLS)
	$(LOCK) $(UPGRADE) --python-version 3.10 setup.py --extra xla --extra dev -c $(TOOLS) -o $(DEV)
	$(LOCK) $(UPGRADE) --python-version 3.10 setup.py --extra test requirements/xla28.in -c $(TOOLS) -o $(XLA28)
	$(LOCK) $(UPGRADE) --python-version 3.11 setup.py $(TORCHTPU_NEEDS) -c $(TOOLS) -o $(TORCHTPU)

# A constraint cannot hold a package that it does not name, so look for any that a lock lacks.
define check-lock
@needed=$$($(COMPILE) --no-header --no-annotate setup.py $(2) -c $(1)) && for pin in $$needed; do \
	cut -d " " -f 1 $(1) | grep -qxF "$$pin" || { echo "$(1) lacks $$pin: run 'make lock UPGRADE='"; exit 1; }; \
done
endef

lock-check: $(AT_LEAST_DEMO)
	$(call check-lock,$(DEV),--extra xla --extra dev)
	$(call check-lock,$(XLA28),--extra test requirements/xla28.in)
	$(call check-lock,$(TORCHTPU),$(TORCHTPU_NEEDS))

# The XLA extras bring torchvision, which the demo does not use.
.venv/installed-demo: setup.py $(TOOLS) $(DEV)
	$(install-tools)
	echo torchvision | $(INSTALL) -c $(DEV) --python .venv/bin/python --excludes - -e ".[$(XLA)]" scikit-learn
	touch $@

.venv/installed: .venv/installed-demo
	$(INSTALL) -c $(DEV) --python .venv/bin/python -e ".[$(XLA),dev]"
	touch $@

.venv-xla28/installed: $(AT_LEAST_DEMO) $(XLA28)
	.venv/bin/uv venv --quiet --allow-existing --python .venv/bin/python .venv-xla28
	$(INSTALL) -c $(XLA28) --python .venv-xla28/bin/python -r requirements/xla28.in -e ".[test]"
	touch $@

# Colab has Python 3.13. If it is not installed, micromamba takes it from conda-forge.
.venv-torchtpu/pyvenv.cfg:
	python3.13 -m venv .venv-torchtpu 2>/dev/null || { \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-python313" -c conda-forge python=3.13 \
		&& .venv-python313/bin/python -m venv .venv-torchtpu; }

# This lock is the list to install, since TorchTPU would otherwise bring libtpu.
# pip, so that torch is taken from where pip is set up to find it.
.venv-torchtpu/installed: setup.py $(TOOLS) $(TORCHTPU) $(wildcard tests/rig/*.py tests/rig/*.c) | .venv-torchtpu/pyvenv.cfg
	.venv-torchtpu/bin/python -m pip install --quiet --no-compile --no-deps -r $(TORCHTPU) -e .
	.venv-torchtpu/bin/python tests/rig/install.py
	touch $@

.venv-recipes/installed:
	$(call venv,.venv-recipes)
	.venv-recipes/bin/python -m pip install --quiet skypilot==0.14.3
	touch $@

.venv-bench/installed: $(AT_LEAST_DEMO)
	$(call venv,.venv-bench)
	$(INSTALL) -c $(DEV) --python .venv-bench/bin/python -e ".[xla,s3]" accelerate transformers peft ijson trl datasets lightning "moto[server]"
	touch $@
