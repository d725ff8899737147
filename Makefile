# Every target first builds the environment in .env, from conda-forge, if it is missing or out of date.
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda || true)
ENV := $(CURDIR)/.env
RUN := PATH="$(ENV)/bin:$$PATH"
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
NATIVE := CMakeLists.txt $(wildcard gpulab/runtime/vulkan/native/*)

.PHONY: lab demo test test-pretrained lint wheel install chromium

lab: install
	$(RUN) gpulab lab --folder notebooks -- $(if $(SUDO),,--allow-root) $(ARGS)

demo: install
	$(RUN) gpulab demo

test: install chromium
	$(RUN) pytest -n 2 $(ARGS)

test-pretrained: install
	$(RUN) pytest -s tests/models/check_pretrained.py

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

# The browser tests drive the Chromium on PATH. conda-forge has none, so it comes from Debian.
chromium:
	command -v chromium || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq chromium; }

.env/.created: environment.yml
	@test -n "$(CONDA)" || { echo "Install micromamba, mamba or conda first."; exit 1; }
	rm -rf "$(ENV)"
	$(CONDA) env create --yes --quiet --prefix "$(ENV)" --file environment.yml
	touch $@

.env/.installed: .env/.created pyproject.toml $(NATIVE)
	$(CONDA) run -p "$(ENV)" python -m pip install --quiet --editable ".[dev]"
	touch $@
