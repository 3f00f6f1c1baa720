PYTHON := .conda/bin/python
BUILT := .conda/built
# A rebuild keeps the kind of the environment that it replaces.
KIND := $(or $(shell cat $(BUILT) 2>/dev/null),cpu)

.PHONY: env env-cuda demo test test-quick gpu-check lint

env: $(BUILT)

$(BUILT): environment.yml pyproject.toml
	python3 tools/build_env.py $(KIND)

env-cuda:
	python3 tools/build_env.py cuda

demo: env
	$(PYTHON) -m repadapter_d2 demo

test: env
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -rs --numprocesses 2 --dist worksteal

test-quick: env
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -rs --numprocesses 2 --dist worksteal -m "not slow"

gpu-check: env
	$(PYTHON) tools/gpu_check.py

lint: env
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	.conda/bin/biome lint --error-on-warnings repadapter_d2/evaluation/report/*.js repadapter_d2/evaluation/report/*.css
