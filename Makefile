# A thin front for CMake, pip and the test runners.

PYTHON ?= python3
LLVM ?= 14
VLLM ?= 0.36.0
VENV := .venv/bin
# What test-versions runs on, oldest first. The newest torch is that of .venv.
OLDEST_TORCH := 2.6.0
TRANSFORMERS_RELEASES := 4.57.6 5.0.0 5.17.0 5.27.1
OLDEST_VENV ?= .venv/torch-$(OLDEST_TORCH)
NATIVE := client/python/attnd/_native
IN_PLACE := --progress-bar off --config-settings wheel.cmake=false --config-settings wheel.py-api=py3
C_FILES = $(shell git ls-files --cached --others --exclude-standard '*.c' '*.h' '*.cu' '*.cuh' '*.cc')
JOBS ?= $(shell nproc)
CTEST = ctest --output-on-failure --no-tests=error --parallel $(JOBS) --test-dir
# PyTorch's idle threads spin, and would take the cores from the other workers.
PYTEST = OMP_NUM_THREADS=1 $(VENV)/pytest --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal
# $(call tests,steps pool) gives the paths of test_steps.py and test_pool.py.
tests = $(foreach name,$1,$(or $(wildcard tests/python/*/test_$(name).py),$(error no test_$(name).py)))
# The emulated tests that are about host code, which is all that ASan sees.
HOST_SIDE_TESTS := cuda_host|wgmma_maps|cuda_tokens|quick_check|device_
# The Python tests of one GPU that test-emu-long repeats on wgmma and on groups of shards.
ON_OTHERS_TOO := $(call tests,promises steps forensics kvcache sharing pool pressure bad_input flash_attn sdpa)
# What `make check` leaves out: these compile, download, or start many processes.
SLOW_TESTS := $(call tests,pytorch promises check install default_client docs gpu_bench machine_code \
                           hf_packed hf_examples hf_pretrained hf_generate)
# Without mma, wgmma takes short sequences too.
ON_WGMMA := TEST_KERNELS=wgmma+general
FUZZ_TARGETS ?= $(notdir $(wildcard tests/fuzz/corpus/*))
FUZZ_SECONDS ?= 600
# How far the static analyser follows a function's paths. This is its own default.
ANALYSER_NODES ?= 225000
ANALYSER = $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=$(ANALYSER_NODES))

.PHONY: help setup packages llvm demo wheel check test test-c test-python test-emu test-emu-long test-large test-arm64 \
        run-emu-tests fuzz soak cuda-debug gpu-bundle lint format settings-docs \
        test-install test-wheel test-versions test-shim test-vllm test-deploy test-prometheus test-images bench bench-gpu bench-perplexity clean

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 18

# $(call use_build,release) links the Python package and .venv to that build.
use_build = mkdir -p $(NATIVE) && \
    ln -sfr build/$1/bin/attnd build/$1/lib/libattnd.so build/$1/lib/binding.abi3.so $(NATIVE) && \
    ln -sfr build/$1/bin/attnd $(VENV)

setup: build-release .venv/installed ## Install the system packages, fill .venv, and build all, with the tests
	@$(call use_build,release)

packages:
	@scripts/install-packages

# build-release, build-debug, build-asan, build-tsan
build-%: packages
	@test build/$*/build.ninja -nt CMakePresets.json || cmake --preset $* --log-level=WARNING
	@cmake --build build/$*

# It is configured each time, since a GPU or nvcc may have come or gone.
build-demo: packages
	@cmake --preset demo --log-level=WARNING -U ATTND_CUDA \
	    '-DATTND_CUDA_ARCHITECTURES=$(or $(ATTND_CUDA_ARCHITECTURES),native)'
	@cmake --build build/demo

# The ASan build uses the release build's kernels and emulator, which take minutes to compile.
build-asan: build-release

# The package is installed in place, and `use_build` links it to a build.
.venv/installed: pyproject.toml | packages
	test -x $(VENV)/pip || $(PYTHON) -m venv .venv
	$(VENV)/pip install --quiet --upgrade pip
	$(VENV)/pip install $(IN_PLACE) --editable '.[dev]'
	@touch $@

# The libraries that test the shim. It sees .venv's packages, so PyTorch is not installed twice.
.venv/shim/installed: | .venv/installed
	$(PYTHON) -m venv $(@D)
	$(VENV)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	    > "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/attnd.pth"
	$(@D)/bin/pip install --quiet timm diffusers 'transformers[serving]'
	@touch $@

# vLLM pins a PyTorch of its own.
.venv/vllm/installed: pyproject.toml | .venv/installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade pip
	$(@D)/bin/pip install $(IN_PLACE) --editable . vllm==$(VLLM) pytest
	@touch $@

$(OLDEST_VENV)/installed:
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==$(OLDEST_TORCH) matplotlib protobuf pytest pytest-xdist pyyaml safetensors
	@touch $@

# A folder for PYTHONPATH, so that all share a torch. Each brings the `kernels` that it can import,
# from an extra that has had two names.
.venv/transformers-%/installed: | .venv/installed
	rm -rf $(@D)
	$(VENV)/pip install --quiet --target $(@D) 'transformers[hub-kernels,kernels]==$*'
	$(VENV)/pip install --quiet --target $(@D) --upgrade --no-deps accelerate==1.16.0 psutil
	@touch $@

# After `make setup` there is no need for a second build, unless GPUs are named.
IS_SET_UP := $(filter %/release/bin/attnd,$(realpath $(NATIVE)/attnd))
DEMO_BUILD := $(if $(ATTND_CUDA_ARCHITECTURES),demo,$(if $(IS_SET_UP),release,demo))

demo: build-$(DEMO_BUILD) .venv/installed ## Generate text with a pretrained model whose KV cache lives in the daemon
	@$(call use_build,$(DEMO_BUILD))
	@$(VENV)/python examples/generate.py

wheel: ## Build the manylinux wheel in dist/; needs micromamba
	$(PYTHON) scripts/build_wheel.py

check: setup ## The quick tests, for the inner loop
	$(VENV)/python scripts/check_includes.py
	$(CTEST) build/release --label-exclude emu
	$(PYTEST) -m 'not emu and not large and not deploy' $(SLOW_TESTS:%=--ignore=%)

test: test-c test-python test-emu ## Run all the tests that need no GPU

test-c: build-release build-asan build-tsan ## The C tests: plain, under ASan and UBSan, and under TSan
	$(CTEST) build/release --label-exclude emu
	$(CTEST) build/asan --label-exclude emu
	$(CTEST) build/tsan --label-exclude emu

test-python: setup ## The Python tests
	$(PYTEST) -m 'not emu and not large and not deploy'

test-emu: setup ## The CUDA back end on the emulator, and the checks of its machine code
	@if grep -q '^ATTND_CUDA:BOOL=ON' build/release/CMakeCache.txt; then \
	    $(MAKE) --no-print-directory run-emu-tests; \
	else \
	    echo "test-emu is skipped: build/release has no CUDA back end, which needs nvcc"; \
	fi

# Only for CuTe's headers, so without the package's many dependencies.
.venv/cutlass: | .venv/installed
	$(VENV)/pip install --quiet --no-deps --target $@ nvidia-cutlass==4.2.0.0

run-emu-tests: .venv/cutlass build-asan
	$(VENV)/python scripts/check_machine_code.py build/release/images
	$(CTEST) build/release --label-regex emu
	$(CTEST) build/asan --tests-regex '$(HOST_SIDE_TESTS)'
	$(PYTEST) -m 'emu and not large'
	$(ON_WGMMA) $(PYTEST) -m emu $(call tests,cases)

test-emu-long: setup ## On the emulator: the promises and cases in full, and one device's tests on wgmma and on shards
	TEST_THOROUGH=1 $(PYTEST) -m emu $(call tests,promises cases shards_cases hf_examples group_stop)
	$(ON_WGMMA) TEST_THOROUGH=1 $(PYTEST) -m emu $(call tests,cases)
	$(ON_WGMMA) $(PYTEST) -m emu $(ON_OTHERS_TOO)
	TEST_GROUP=heads:2 $(PYTEST) -m emu $(ON_OTHERS_TOO)
	TEST_GROUP=context:3 $(PYTEST) -m emu $(ON_OTHERS_TOO)

test-large: setup ## The cases that take many gigabytes, and a long run of the cache's model test
	$(VENV)/pytest -m large $(call tests,large cache_model)

soak: setup ## Well-behaved clients among unruly ones for 15 minutes; SOAK='--seconds 60 --seed 1' varies it
	PYTHONPATH=tests/python:tests/python/support $(VENV)/python -m soak $(SOAK)

test-install: setup ## The README's example after each way of installing, the slow ones too
	$(PYTEST) -m '' $(call tests,install native_build)

test-wheel: setup wheel ## As root: the wheel, and an install from a git URL, in a clean Debian
	@scripts/install-packages debootstrap
	$(VENV)/pytest -m large $(call tests,clean_root)

test-versions: setup $(OLDEST_VENV)/installed $(TRANSFORMERS_RELEASES:%=.venv/transformers-%/installed) ## The oldest and newest torch, and four releases of transformers; installs 6 GB
	JOBS=$(JOBS) tests/versions/run $(OLDEST_VENV) .venv $(TRANSFORMERS_RELEASES:%=.venv/transformers-%)

test-shim: setup .venv/shim/installed ## timm, diffusers and `transformers serve` on attnd.shim
	OMP_NUM_THREADS=1 .venv/shim/bin/python -m pytest tests/shim

test-vllm: setup .venv/vllm/installed ## The plug-in in vLLM itself, without a GPU; installs 9 GB
	.venv/vllm/bin/pytest tests/vllm

test-deploy: setup test-prometheus ## Check the Dockerfile, deploy/ and the GitHub workflow with their own tools
	@scripts/install-deploy-tools
	$(VENV)/pip install --quiet kubernetes-validate
	$(VENV)/pytest $(call tests,deploy)

test-images: setup ## As root: build the Dockerfile's images without Docker, and have each serve
	@scripts/install-packages debootstrap iproute2
	$(VENV)/python scripts/replay_dockerfile.py \
	    --build-arg 'CMAKE_OPTIONS=-DATTND_CUDA_ARCHITECTURES=80 -DATTND_GENERIC_TILES=ON'

test-prometheus: setup ## The alert rules' tests, and a real Prometheus that scrapes loaded daemons
	@scripts/install-packages prometheus
	$(VENV)/pytest $(call tests,prometheus)

test-arm64: ## The engine's tests on the NEON kernels, under qemu-user
	scripts/test-arm64

fuzz: packages ## Fuzz each of FUZZ_TARGETS for FUZZ_SECONDS, under ASan and UBSan
	@scripts/install-packages clang-14 libclang-rt-14-dev llvm-14
	@test build/fuzz/build.ninja -nt CMakePresets.json || cmake --preset fuzz --log-level=WARNING
	@cmake --build build/fuzz --target $(FUZZ_TARGETS:%=fuzz_%)
	@set -e; for target in $(FUZZ_TARGETS); do \
	    mkdir -p build/fuzz/corpus/$$target; \
	    build/fuzz/bin/fuzz_$$target -max_total_time=$(FUZZ_SECONDS) -timeout=60 -print_final_stats=1 \
	        -entropic_scale_per_exec_time=1 \
	        -artifact_prefix=build/fuzz/$$target- build/fuzz/corpus/$$target tests/fuzz/corpus/$$target; \
	done

cuda-debug: build-cuda-debug ## Build build/cuda-debug/bin/attnd, whose kernels have -G

gpu-bundle: setup ## Pack build/gpu-bundle, which tests and times attnd on a machine with a GPU
	@scripts/install-packages patchelf
	@cmake --build build/release --target candidates
	@$(VENV)/python scripts/pack_gpu_bundle.py build/release

# Each LLVM release formats and warns differently, so the version is fixed.
llvm:
	@scripts/install-packages clang-format-$(LLVM) clang-tidy-$(LLVM)

lint: setup llvm ## The direction of includes, clang-format, clang-tidy, ruff and mypy
	$(VENV)/python scripts/check_includes.py
	@clang-format-$(LLVM) --dry-run --Werror $(C_FILES)
	@printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy-$(LLVM) --quiet -p build/release $(ANALYSER)
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy

format: setup llvm ## Reformat all the code
	@clang-format-$(LLVM) -i $(C_FILES)
	$(VENV)/ruff check --select I --fix --quiet
	$(VENV)/ruff format

settings-docs: build-release ## Write config/attnd.ini and the table in docs/settings.md anew
	@$(PYTHON) scripts/describe_settings.py build/release/bin/attnd

bench: setup ## Time attnd against PyTorch, under many clients, and as it grows
	@$(VENV)/python bench/run.py
	@$(VENV)/python bench/service.py
	@$(VENV)/python bench/growth.py
	@$(VENV)/python bench/shim.py

bench-gpu: setup ## Time kernels, calls and a model on a GPU, against PyTorch's flash and cuDNN kernels
	@$(VENV)/python bench/gpu.py
	@$(VENV)/python bench/gpu_model.py

bench-perplexity: setup ## What the 8-bit caches cost a pretrained model
	@$(VENV)/python bench/perplexity.py

clean: ## Remove what was built, but not .venv
	rm -rf build $(NATIVE)
