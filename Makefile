# Every target first builds the environment in .env, from conda-forge, if it is missing or out of date.
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda || true)
ENV := $(CURDIR)/.env
RUN := PATH="$(ENV)/bin:$$PATH"
NATIVE := CMakeLists.txt $(wildcard gpulab/runtime/native/*)

.PHONY: lab demo test lint wheel install

lab: install
	$(RUN) jupyter lab $(firstword $(sort $(wildcard notebooks/01*.ipynb)))

demo: install
	$(RUN) gpulab demo

test: install
	$(RUN) pytest -n 2 $(ARGS)

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

wheel: install
	rm -rf build/wheel dist
	$(CONDA) run -p "$(ENV)" python -m pip wheel --no-deps --wheel-dir build/wheel --config-settings build-dir= .
	$(RUN) LD_LIBRARY_PATH="$(ENV)/lib" auditwheel repair --wheel-dir dist build/wheel/*.whl

install: .env/.installed

.env/.created: environment.yml
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first."; exit 1; }
	rm -rf "$(ENV)"
	$(CONDA) env create --yes --quiet --prefix "$(ENV)" --file environment.yml
	touch $@

.env/.installed: .env/.created pyproject.toml $(NATIVE)
	$(CONDA) run -p "$(ENV)" python -m pip install --quiet --editable ".[dev]"
	touch $@
