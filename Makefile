# Every target installs what it needs. Environments and caches live in CACHE, outside the checkout.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/roundel
PYTHON ?= python3
JOBS ?= $(shell nproc)

ENV := $(CACHE)/dev
stamp = $(ENV)/installed-$(1)-$(firstword $(shell cksum requirements/$(1).txt))
DEMO_ENV := $(call stamp,demo)
DEV_ENV := $(call stamp,dev)
PY := $(ENV)/bin/python

export ROUNDEL_DEV_CACHE := $(CACHE)
export CCACHE_DIR := $(CACHE)/ccache
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export PYTHONPATH := $(CURDIR)/python

PACKAGES := ca-certificates ccache cmake g++ git ninja-build python3-dev python3-venv \
	libcli11-dev libfmt-dev libhwloc-dev libhwy-dev libgmock-dev libgtest-dev librapidcheck-dev
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -DROUNDEL_BUILD_TESTS=ON -DROUNDEL_WERROR=ON

.NOTPARALLEL:
.PHONY: build packages clean

packages:
	@scripts/install-packages $(PACKAGES)

$(DEMO_ENV): | packages
	test -x $(PY) || $(PYTHON) -m venv $(ENV)
	$(PY) -m pip install --quiet -r requirements/demo.txt
	touch $@

$(DEV_ENV): $(DEMO_ENV)
	$(PY) -m pip install --quiet -r requirements/demo.txt -r requirements/dev.txt
	touch $@

build/release/build.ninja: | $(DEMO_ENV)
	$(CONFIGURE) -B build/release -DROUNDEL_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(PY)

# Leaves a working package in python/: use it with PYTHONPATH=python.
build: packages build/release/build.ninja
	cmake --build build/release -j $(JOBS) --target installed
	cmake --install build/release --prefix python/roundel >/dev/null

clean:
	rm -rf build dist python/roundel/bin python/roundel/include python/roundel/lib python/roundel/*.so
