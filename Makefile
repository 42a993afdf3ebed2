# Every target that needs no GPU sets itself up in a local virtual environment.

PYTHON ?= python3
REPORT ?= out/gpu-check
VENV := .venv
RUN := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
NATIVE_SOURCES := setup.py CMakeLists.txt $(shell find csrc -type f)
CPP_FILES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test sweep lint bench wheel clean
.PHONY: gpu-check gpu-tests gpu-sanitizers gpu-benchmarks gpu-rehearsal

demo: $(VENV)/has-demo
	$(RUN) python examples/demo.py $(ARGS)

test: $(VENV)/has-test
	$(RUN) python -m pytest -n 2 -m "not sweep" $(ARGS)

sweep: $(VENV)/has-test
	$(RUN) python -m pytest -n 2 -m sweep $(ARGS)

lint: $(VENV)/has-test
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) clang-format --dry-run --Werror $(CPP_FILES)

bench: $(VENV)/has-bench
	$(RUN) python -m benchmarks.micro out/bench $(ARGS)

# The wheel is built from the sdist, so a file missing from the sdist fails here.
wheel: | $(VENV)
	$(RUN) pip install --quiet build
	$(RUN) python -m build

# Offline, in the interpreter at hand, as on a borrowed GPU machine. gpu-check runs all three.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(REPORT) $(ARGS)

gpu-tests gpu-sanitizers gpu-benchmarks: gpu-%:
	$(PYTHON) scripts/gpu_check.py $(REPORT) --checks $* $(ARGS)

gpu-rehearsal: $(VENV)/has-test
	$(RUN) python scripts/gpu_check.py out/gpu-rehearsal --rehearse $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info softtarget_ext/*.so

$(VENV):
	$(PYTHON) -m venv $@

$(VENV)/has-%: pyproject.toml $(NATIVE_SOURCES) | $(VENV)
	$(RUN) pip install --editable '.[$*]'
	touch $@
