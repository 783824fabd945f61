# Every target installs what it needs. Environments and caches live in CACHE, outside the checkout.

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/roundel
# Debian's own build, if it is of python3's version: it imports a framework 1.4 times as fast as
# one that was built without profiles, as pyenv's are.
version = $(shell $(1) -V 2>/dev/null | cut -d. -f1,2)
DEBIAN_PYTHON := $(if $(wildcard /etc/debian_version),/usr/bin/python3,python3)
PYTHON ?= $(if $(subst $(call version,$(DEBIAN_PYTHON)),,$(call version,python3)),python3,$(DEBIAN_PYTHON))
# CI turns this on. Elsewhere a newer compiler's new warning must not stop the build.
WERROR ?= OFF
JOBS ?= $(shell nproc)

ENV := $(CACHE)/dev
stamp = $(ENV)/installed-$(1)-$(firstword $(shell cksum requirements/$(1).txt))
DEMO_ENV := $(call stamp,demo)
DEV_ENV := $(call stamp,dev)
OLDEST := $(CACHE)/oldest
OLDEST_ENV := $(OLDEST)/installed-$(firstword $(shell cksum requirements/oldest.txt))
NVRTC := $(CACHE)/nvrtc-11.8.89
KIT := build/gpu-kit
KIT_BUILDER := $(CACHE)/gpu-kit-builder
KIT_USER := $(CACHE)/gpu-kit-user
# All that the kit may find on a machine; SciPy came with JAX before 0.12. Add versions to match one.
KIT_USER_PACKAGES ?= torch jax scipy pytest
NEW_PYTHON = $$(scripts/find-python $(PYTHON) $(CACHE)/python3.12)
PY := $(ENV)/bin/python
UV := $(CACHE)/uv/bin/uv
# $(1): an environment.
install = $(UV) pip install --quiet --python $(1)/bin/python

export ROUNDEL_DEV_CACHE := $(CACHE)
# Real data sets, for the tests that use them when they are there; see docs/development.md.
export ROUNDEL_TEST_DATA ?= $(abspath ../shared/data)
export UV_CACHE_DIR := $(CACHE)/uv-cache
export CCACHE_DIR := $(CACHE)/ccache
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
# Without these, ccache passes over whatever uses a precompiled header.
export CCACHE_SLOPPINESS := pch_defines,time_macros,include_file_mtime,include_file_ctime
export CCACHE_DEPEND := 1
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CMAKE_CUDA_COMPILER_LAUNCHER := ccache
export PYTHONPATH := $(CURDIR)/python

PACKAGES := ca-certificates ccache cmake g++ git ninja-build python3-dev python3-venv \
	libcli11-dev libdnnl-dev libfast-float-dev libfmt-dev libhwloc-dev libhwy-dev libisal-dev \
	libprotozero-dev libyaml-cpp-dev nlohmann-json3-dev zlib1g-dev libgmock-dev libgtest-dev \
	libthrust-dev libucx-dev
# For the hosts that tests and benchmarks make out of network namespaces.
CLUSTER_PACKAGES := iproute2 openmpi-bin openssh-client openssh-server
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -DROUNDEL_BUILD_TESTS=ON -DROUNDEL_WERROR=$(WERROR)
CTEST := ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
CPP_FILES := git ls-files -co --exclude-standard '*.cc' '*.h' '*.cu'
# One worker more than there are processors, since many tests wait on a timeout.
PYTEST = -m pytest -n $(shell expr $(JOBS) + 1) --dist loadgroup $(PYTEST_FLAGS)
SANITIZED := engine_tests device_tests
COMMA := ,

.NOTPARALLEL:
.PHONY: acceptance announce-demo bench bench-peers build build-tests clean cluster-packages dataset \
	demo format gpu-kit kernels lint lint-inputs packages test test-cpp test-gpu-kit test-hosts \
	test-long test-oldest test-python test-sanitizers wheel
.DEFAULT_GOAL := build

packages:
	@scripts/install-packages $(PACKAGES)

cluster-packages:
	@scripts/install-packages $(CLUSTER_PACKAGES)

$(UV): | packages
	$(PYTHON) -m venv $(CACHE)/uv
	$(CACHE)/uv/bin/python -m pip install --quiet uv

$(DEMO_ENV): | $(UV)
	test -x $(PY) || $(PYTHON) -m venv $(ENV)
	$(call install,$(ENV)) -r requirements/demo.txt
	touch $@

$(DEV_ENV): $(DEMO_ENV)
	$(call install,$(ENV)) -r requirements/demo.txt -r requirements/dev.txt
	$(call install,$(ENV)) --no-deps keras-hub tensorflow-text tf-keras
	touch $@

$(OLDEST_ENV): $(DEMO_ENV)
	$(PY) -m venv $(OLDEST)
	$(call install,$(OLDEST)) -r requirements/oldest.txt
	touch $@

build/release/build.ninja: | $(DEMO_ENV)
	$(CONFIGURE) -B build/release -DROUNDEL_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(PY)

# Leaves a working package in python/: use it with PYTHONPATH=python.
build: packages build/release/build.ninja
	cmake --build build/release -j $(JOBS) --target installed
	cmake --install build/release --prefix python/roundel >/dev/null

build-tests: build
	cmake --build build/release -j $(JOBS)

dataset:
	@scripts/install-packages dataset-fashion-mnist || echo "Keras will download Fashion-MNIST instead."

announce-demo:
	@echo "Building Roundel, to train on Fashion-MNIST. The first time, that takes some minutes."

# TensorFlow prints two lines as it loads, whatever its log level.
demo: private SHELL := bash -o pipefail
demo: announce-demo build dataset
	@{ $(PY) -m roundel run -np 2 $(PY) examples/fashion_mnist.py $(DEMO_FLAGS) 2>&1 >&3 | \
		sed -u '/messages before absl::InitializeLog\|oneDNN custom operations/d' >&2; } 3>&1

# A self-contained wheel. It compiles exactly as `build` does, so the cache serves it.
# $(1): an environment; $(2): a build folder; $(3): the folder for the wheel.
define wheel
rm -rf build/unrepaired $(3)
CXX="$${CXX:-c++}" $(1)/bin/python -m pip wheel --quiet --no-deps --no-build-isolation \
	-w build/unrepaired --config-settings=build-dir=$(2) \
	--config-settings=cmake.define.ROUNDEL_WERROR=$(WERROR) .
PATH="$(1)/bin:$$PATH" auditwheel repair -w $(3) build/unrepaired/*.whl
endef

wheel: packages $(DEV_ENV)
	$(call wheel,$(ENV),build/wheel,dist)

$(KIT_BUILDER)/installed: | $(UV)
	python=$(NEW_PYTHON) && $$python -m venv $(KIT_BUILDER)
	$(call install,$(KIT_BUILDER)) auditwheel nanobind patchelf scikit-build-core
	touch $@

# All that a machine with a GPU and no network needs to check Roundel; see docs/devices.md.
gpu-kit: packages dataset $(KIT_BUILDER)/installed
	rm -rf $(KIT)
	$(call wheel,$(KIT_BUILDER),build/stable-wheel,$(KIT)/wheels)
	$(KIT_BUILDER)/bin/python scripts/gpu-kit/assemble $(KIT)

# The kit on the CPU, in an environment that has nothing but what the kit asks for.
test-gpu-kit: gpu-kit
	python=$(NEW_PYTHON) && $$python -m venv $(KIT_USER)
	PYTHONPATH= $(call install,$(KIT_USER)) $(KIT_USER_PACKAGES)
	PYTHONPATH= $(KIT_USER)/bin/python -B $(KIT)/check --device cpu --output build/gpu-kit-results

test: test-cpp test-python

test-cpp: build-tests
	$(CTEST) build/release

# $(1): a build folder; $(2): the sanitizers; $(3): the suites. Older sanitizer runtimes cannot cope
# with the wide address randomisation of newer kernels, so it is turned off where that is allowed.
define sanitize
$(CONFIGURE) -B $(1) -DCMAKE_BUILD_TYPE=Sanitize -DROUNDEL_BUILD_CUDA=OFF -DROUNDEL_SANITIZE=$(2)
cmake --build $(1) -j $(JOBS) --target $(3)
$(shell setarch -R true 2>/dev/null && echo setarch -R) $(CTEST) $(1) -L "$$(echo $(3) | tr ' ' '|')"
endef

test-sanitizers: packages
	$(call sanitize,build/thread,thread,$(SANITIZED))
	$(call sanitize,build/address,address$(COMMA)undefined,$(SANITIZED))

test-python: build-tests cluster-packages dataset wheel
	$(PY) $(PYTEST)

# The adapters' tests, with the very same binaries, on the oldest supported frameworks.
test-oldest: build dataset $(OLDEST_ENV)
	$(OLDEST)/bin/python $(PYTEST) $(addprefix tests/python/,embedding keras tensorflow torch)

# The adapters' tests again, with the ranks of every job on two hosts.
test-hosts: build-tests cluster-packages dataset $(DEV_ENV)
	for mpi in openmpi mpich; do $(PY) $(PYTEST) --across-hosts $$mpi $(addprefix tests/python/,\
		jax keras tensorflow torch transport/device/test_torch_devices.py) || exit; done

test-long: SANITIZED += data_tests launch_tests model_tests
test-long: build-tests cluster-packages dataset wheel test-sanitizers test-gpu-kit test-hosts
	@scripts/install-packages slurm-wlm
	$(PY) -m pytest -m long --fresh-pythons $(PYTEST_FLAGS)

$(NVRTC): | $(DEMO_ENV)
	$(call install,$(ENV)) --target $@.part nvidia-cuda-nvrtc-cu11==11.8.89
	mv $@.part $@

# After a change to src/cuda/kernels/.
kernels: $(NVRTC)
	$(PY) scripts/compile-kernels $(NVRTC)

lint-inputs: build-tests $(DEV_ENV) $(NVRTC)

lint: lint-inputs
	$(CPP_FILES) | xargs $(ENV)/bin/clang-format --dry-run --Werror
	$(PY) scripts/clang-tidy-cached $(ENV)/bin/clang-tidy build/release $(CACHE)/clang-tidy
	$(PY) scripts/compile-kernels --check $(NVRTC)
	$(ENV)/bin/ruff check
	$(ENV)/bin/ruff format --check
	$(ENV)/bin/mypy --cache-dir $(CACHE)/mypy

format: $(DEV_ENV)
	$(CPP_FILES) | xargs $(ENV)/bin/clang-format -i
	$(ENV)/bin/ruff format

# Compares with whichever peers `make bench-peers` has installed.
bench: build cluster-packages $(DEV_ENV)
	$(PY) benchmarks/run.py $(BENCH_FLAGS)

# Trains the recipes to their stated accuracy, on the data sets in ROUNDEL_TEST_DATA.
acceptance: build $(DEV_ENV)
	$(PY) benchmarks/recipes/acceptance.py --data $(ROUNDEL_TEST_DATA)

bench-peers:
	scripts/install-peers

clean:
	rm -rf build dist $(addprefix python/roundel/,aliases bin include lib *.so)
