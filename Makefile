PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
PYTEST := $(BIN)/python -m pytest --numprocesses auto --dist worksteal
EMULATOR ?= build/emulator

.PHONY: demo test test-all test-emulator test-sanitized test-targets lint clean

demo: $(INSTALLED)
	$(BIN)/delegate smoke

test: $(INSTALLED)-dev
	$(PYTEST) -m "not slow and not emulator and not targets" $(PYTEST_ARGS)

# The quick tests, then the rest of the matrix of backends and schedules.
test-all: test
	$(PYTEST) -m "slow and not emulator and not targets" $(PYTEST_ARGS)

# With SERIAL=..., the same tests run on that phone. The models come first, while there is a network.
test-emulator: $(INSTALLED)-dev $(if $(SERIAL),,$(EMULATOR))
	$(BIN)/python -m models fetch >/dev/null
	$(if $(SERIAL),DELEGATE_TEST_SERIAL="$(SERIAL)",$(BIN)/python -m android.emulator $(EMULATOR) --) \
	  $(BIN)/python -m pytest -m emulator tests/devices $(PYTEST_ARGS)

# The exported library's C under each sanitizer. Python itself is not built with them, so their
# runtimes are preloaded, and its own leaks are passed over. The tests count our leaks.
# A driver's LLVM gives a thread a signal stack, which AddressSanitizer would take for its own.
SANITIZED := $(PYTEST) tests/export/test_delegate.py tests/export/test_parts.py \
  tests/export/test_standalone.py tests/export/test_gpus.py $(PYTEST_ARGS)
REPORTS := log_path=$(CURDIR)/build/sanitizer
preloading = LD_PRELOAD="$(shell gcc -print-file-name=$(1)) $(shell gcc -print-file-name=libstdc++.so.6)"
test-sanitized: $(INSTALLED)-dev
	mkdir -p build && rm -f build/sanitizer.*
	$(call preloading,libasan.so) ASAN_OPTIONS=detect_leaks=0:use_sigaltstack=0:$(REPORTS) \
	  UBSAN_OPTIONS=$(REPORTS) $(SANITIZED) --sanitize address,undefined || { cat build/sanitizer.*; false; }
	setarch --addr-no-randomize env $(call preloading,libtsan.so) \
	  TSAN_OPTIONS=halt_on_error=1:suppressions=$(CURDIR)/tests/export/races.txt:$(REPORTS) \
	  $(SANITIZED) --sanitize thread || { cat build/sanitizer.*; false; }

# The product on a shimmed GPU, and the kernels' tests on each kind of arm64 core.
test-targets: $(INSTALLED)-dev
	$(PYTEST) -m targets tests/export tests/tools $(PYTEST_ARGS)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	find android delegate/export examples tests/export -name '*.[ch]' | xargs $(BIN)/clang-format --dry-run --Werror

clean:
	rm -rf $(VENV) $(EMULATOR) build/targets .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[all]"
	$(BIN)/python -m compileall -q delegate
	touch $@

$(INSTALLED)-dev: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable ".[all,dev]"
	touch $@

$(EMULATOR): | $(INSTALLED)
	android/emulator/build.sh $@ $(BIN)/python
