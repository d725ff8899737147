# Every target first builds what it needs: the environment in .env, from conda-forge, and other tools in .tools.
ENV := $(CURDIR)/.env
TOOLS := .tools
BUILD := build
DIST := dist
TOOLS_PATH := $(abspath $(TOOLS))
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda || echo "$(TOOLS_PATH)/conda/bin/micromamba")
CREATE := "$(CONDA)" create --yes --quiet --override-channels --channel conda-forge --prefix
RUN := PATH="$(ENV)/bin:$$PATH"
WITH_WHEELS := $(RUN) GPULAB_TOOLS="$(TOOLS_PATH)" GPULAB_DIST="$(abspath $(DIST))"
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
MACOS := $(filter Darwin,$(shell uname))
NATIVE := CMakeLists.txt $(wildcard gpulab/runtime/vulkan/native/*)
# Those that `wheel` and `wheel-windows` build for. 3.12's wheel uses the stable ABI, and so serves every later Python.
PYTHONS := 3.12

.PHONY: lab demo test test-slow test-pretrained test-programs test-drivers test-wheels test-windows lint
.PHONY: wheel wheel-windows wheels install conda chromium wine
.NOTPARALLEL:

lab: install
	$(RUN) gpulab lab --folder notebooks -- $(if $(SUDO),,--allow-root) $(ARGS)

demo: install
	$(RUN) gpulab demo

test: install chromium
	$(RUN) pytest -n 2 -m "not slow" $(ARGS)

test-slow: install chromium
	$(RUN) pytest -n 2 -m slow $(ARGS)

test-pretrained: install
	$(RUN) pytest -s $(wildcard tests/*/check_pretrained.py) $(ARGS)

test-programs: install
	$(RUN) pytest tests/programs/check_speeding_up.py $(ARGS)

test-drivers: install chromium
	$(RUN) pytest $(wildcard tests/drivers/check_*.py) $(ARGS)

test-wheels: chromium native-wheel-3.11 native-wheel-3.12 $(TOOLS)/python3.13/.created $(TOOLS)/python3.14/.created
	$(WITH_WHEELS) pytest tests/systems/check_wheels.py $(ARGS)

test-windows: install wine windows-wheel-3.11 windows-wheel-3.12 $(TOOLS)/windows3.14/.created
	$(RUN) mypy --platform win32
	$(WITH_WHEELS) xvfb-run -a pytest tests/systems/check_windows.py $(ARGS)

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

wheel: $(PYTHONS:%=native-wheel-%)

wheel-windows: $(PYTHONS:%=windows-wheel-%)

wheels:
	$(MAKE) wheel wheel-windows PYTHONS="3.11 3.12"

install: .env/.installed

conda:
	$(if $(word 2,$(CURDIR)),$(error conda-forge's compiler fails in a path with a space. Move the clone from "$(CURDIR)"))
	@command -v "$(CONDA)" >/dev/null || python3 tools/micromamba.py "$(TOOLS_PATH)/conda"

# conda-forge has no Chromium. Debian has, and elsewhere Playwright fetches its own. Playwright itself needs libatomic.
chromium: install
	command -v chromium || command -v chromium-browser || \
	if grep -qsx ID=debian /etc/os-release && command -v $(or $(SUDO),apt-get); then $(call APT,chromium libatomic1); \
	else $(RUN) LD_LIBRARY_PATH="$(ENV)/lib" playwright install chromium; fi

wine:
	command -v wine && command -v xvfb-run || { $(call APT,wine wine64 xvfb xauth libvulkan1 mesa-vulkan-drivers); }

APT = $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq $(1)

.env/.created: environment$(if $(MACOS),-macos).yml | conda
	rm -rf "$(ENV)"
	"$(CONDA)" env create --yes --quiet --prefix "$(ENV)" --file $<
	touch $@

.env/.installed: .env/.created pyproject.toml $(NATIVE)
	"$(CONDA)" run -p "$(ENV)" python -m pip install --quiet --editable ".[dev]"
	touch $@

include tools/wheels.mk
