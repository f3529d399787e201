# Each target sets up .venv first. Without make, run the lines of a target by hand.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
VLLM ?= 0.32.0
VLLM_VENV = .venv-vllm-$(VLLM)

.PHONY: demo test test-slow test-engines test-vllm test-sglang test-firefox test-sweeps lint benchmark

demo: $(VENV)/.demo
	$(BIN)/layerdiff demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'slow and not engines and not sweep'

test-sweeps: $(VENV)/.dev $(VLLM_VENV)/.agent
	VLLM_VENVS=$(abspath $(VLLM_VENV)) $(BIN)/pytest -n 2 --dist loadfile -m sweep

test-engines: test-vllm test-sglang

test-vllm: $(VENV)/.dev $(VLLM_VENV)/.agent
	VLLM_VENVS=$(abspath $(VLLM_VENV)) $(BIN)/pytest -m engines tests/engines

test-sglang: $(VENV)/.dev .venv-sglang/.engine
	.venv-sglang/bin/pip install --quiet --disable-pip-version-check --no-deps -e .
	SGLANG_VENV=$(abspath .venv-sglang) $(BIN)/pytest -m engines tests/engines/test_sglang.py

test-firefox: $(VENV)/.dev
	TEST_BROWSER=firefox $(BIN)/pytest -m 'not sweep' tests/dashboard

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

$(VENV)/.demo $(VENV)/.dev: pyproject.toml constraints.txt $(wildcard agent/layerdiff/kernels/csrc/*.[ch])
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(subst .,,$(@F))]'
	touch $@

$(VLLM_VENV)/.engine: tests/engines/install-vllm
	tests/engines/install-vllm $(VLLM_VENV) $(VLLM)
	touch $@

$(VLLM_VENV)/.agent: $(VLLM_VENV)/.engine pyproject.toml
	$(VLLM_VENV)/bin/pip install --quiet --disable-pip-version-check --no-deps -e .
	touch $@

.venv-sglang/.engine: tests/engines/install-sglang
	$(MAKE) VLLM=0.35.0 .venv-vllm-0.35.0/.engine
	tests/engines/install-sglang .venv-sglang $(abspath .venv-vllm-0.35.0)
	touch $@
