# Each target sets up .venv with an editable install, and recompiles whatever has changed.

PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
export CYTHON_CACHE_DIR ?= $(CURDIR)/.cache/cython
# The tests of installing compile everything again, which ccache makes almost free.
export CCACHE_DIR ?= $(CURDIR)/.cache/ccache
ifneq ($(shell command -v ccache),)
export CC := ccache $(CC)
endif
# With it, every daemon and rank that a test starts would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

ROOTS := fabric daemon client
COMPILED := $(shell grep -rlx --include='*.py' '\# compile: cython' $(ROOTS); find $(ROOTS) -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]')

.PHONY: help build demo test quick long lint bench clean

help: ## list the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' Makefile

build: $(VENV)/.installed ## install into .venv and compile

demo: build ## sort numbers on two local nodes, and show their status
	fabricctl run -n 4 --nodes 2 --config examples/two_rails.toml --status python examples/sample_sort.py

# Tests spend a third of their time waiting, so there is one more worker than cores.
# The virtual machines run last, as a job of 48 ranks beside them would starve their watchdogs. The one
# for RDMA needs a core for minutes, and the tests that have an xdist_group keep another busy meanwhile.
# Status 5 means that ARGS chose no test of that half.
test: lint ## run every check and test; ARGS go to pytest
	pytest -n $$(($$(nproc) + 1)) --dist worksteal -m 'not guest and not xdist_group' $(ARGS) || [ $$? = 5 ]
	pytest -n 2 --dist loadgroup -m 'guest or xdist_group' $(ARGS) || [ $$? = 5 ]

quick: $(VENV)/.tools ## run the tests that take under a second each
	pytest -n auto --dist worksteal -m 'not slow and not guest' $(ARGS)

long: $(VENV)/.tools ## run the tests that are too long for CI
	pytest -m long $(ARGS)

lint: $(VENV)/.tools ## check style, types and the direction of imports
	ruff check
	ruff format --check
	mypy
	lint-imports

bench: $(VENV)/.tools ## measure beside Open MPI, UCX and pyzmq; ARGS go to `python -m benchmarks`
	python -m benchmarks $(ARGS)

clean: ## remove .venv and everything built
	rm -rf $(VENV) .cache build dist
	find $(ROOTS) \( -name '*.so' -o -name '*.egg-info' \) -prune -exec rm -r {} +

$(VENV)/.builders: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q 'setuptools>=77' 'setuptools-scm>=10.3' 'cython>=3.3,<4'
	touch $@

# pip would compile every module each time, and setup.py compiles only those that have changed.
$(VENV)/.compiled: setup.py tools/cythonic.py fabric/fabric_core/limits.py $(COMPILED) | $(VENV)/.builders
	$(VENV)/bin/python setup.py -q build_ext --inplace
	touch $@

# The stamp holds what the version comes from, so that a new commit renews the version and nothing else.
REVISION := $(shell git describe --always --long --tags --dirty 2>/dev/null)
ifneq ($(REVISION),$(shell cat $(VENV)/.installed 2>/dev/null))
.PHONY: $(VENV)/.installed
endif
$(VENV)/.installed: pyproject.toml $(VENV)/.compiled
	NODEFABRIC_METADATA_ONLY=1 $(VENV)/bin/pip install -q --no-build-isolation -e .
	echo '$(REVISION)' > $@

# Asked for `.[dev]`, pip would compile everything again, so it gets only that extra's packages.
$(VENV)/.tools: pyproject.toml | $(VENV)/.installed
	python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["dev"], sep="\n")' > $@.txt
	$(VENV)/bin/pip install -q --no-compile -r $@.txt
	touch $@
