# Each target sets up .venv first. Without make, run the lines of a target by hand.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# A version, "oldest" or "newest". pip's index says which release that is, when a target needs it.
VLLM ?= newest
vllm_venv = $(abspath .venv-vllm-$(shell tests/engines/release vllm $(1)))
sglang_venv = $(abspath .venv-sglang-$(shell tests/engines/release sglang $(1)))

.PHONY: install-vllm demo test test-slow test-engines test-vllm test-sglang test-firefox test-sweeps lint benchmark

demo: $(VENV)/.demo
	$(BIN)/layerdiff demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'slow and not engines and not sweep'

test-sweeps: $(VENV)/.dev install-vllm
	VLLM_VENVS=$(call vllm_venv,$(VLLM)) $(BIN)/pytest -n 2 --dist loadfile -m sweep

# The oldest and the newest release of each engine, on the torch that it pins, with every feature.
test-engines: $(VENV)/.dev test-sglang
	tests/engines/install-vllm $(call vllm_venv,oldest)-pinned oldest pinned
	VLLM_VENVS=$(call vllm_venv,oldest)-pinned:$(call vllm_venv,newest)-pinned \
		$(BIN)/pytest -m engines tests/engines --ignore tests/engines/test_sglang.py

test-vllm: $(VENV)/.dev install-vllm
	VLLM_VENVS=$(call vllm_venv,$(VLLM)) \
		$(BIN)/pytest -m engines tests/engines --ignore tests/engines/test_vllm_features.py

test-sglang: $(VENV)/.dev
	tests/engines/install-vllm $(call vllm_venv,newest)-pinned newest pinned
	set -e; for venv in $(sort $(call sglang_venv,oldest) $(call sglang_venv,newest)); do \
		tests/engines/install-sglang $$venv $(call vllm_venv,newest)-pinned $${venv##*-}; \
		SGLANG_VENVS=$$venv $(BIN)/pytest -m engines tests/engines/test_sglang.py; \
	done

test-firefox: $(VENV)/.dev
	TEST_BROWSER=firefox $(BIN)/pytest -m 'not sweep' tests/dashboard

lint: $(VENV)/.dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/cycles.py
	node_modules/.bin/biome ci --error-on-warnings
	node_modules/.bin/tsc

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

$(VENV)/.demo $(VENV)/.dev: pyproject.toml constraints.txt $(wildcard */*/*/csrc/* */*/*/*/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(subst .,,$(@F))]'
	touch $@

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund --ignore-scripts

install-vllm:
	tests/engines/install-vllm $(call vllm_venv,$(VLLM)) $(VLLM)
