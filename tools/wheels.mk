# The wheels, as `native-wheel-3.12` and `windows-wheel-3.11`. Each is built by the Python that it is for.
PIP_WHEEL = "$(TOOLS_PATH)/python$*/bin/python" -m pip wheel --no-deps .
TAG = $(if $(filter 3.11,$*),cp311-cp311,cp312-abi3)
REPAIR = $(if $(MACOS),delocate-wheel,LD_LIBRARY_PATH="$(ENV)/lib" auditwheel repair)

native-wheel-%: install $(TOOLS)/python%/.created
	rm -rf "$(BUILD)/$@"
	"$(CONDA)" run -p "$(ENV)" $(PIP_WHEEL) --wheel-dir "$(BUILD)/$@" -C build-dir=
	$(RUN) $(REPAIR) --wheel-dir "$(DIST)" "$(BUILD)/$@"/*.whl

# All Pythons share one build folder, so that glslang is compiled once. CMake's cache would remember the last Python.
windows-wheel-%: $(TOOLS)/python%/.created $(TOOLS)/windows%/.created $(TOOLS)/mingw/.created $(TOOLS)/sources/.created
	rm -f "$(BUILD)/windows/CMakeCache.txt"
	PATH="$(TOOLS_PATH)/mingw/bin:$$PATH" $(PIP_WHEEL) --wheel-dir "$(DIST)" -C wheel.tags=$(TAG)-win_amd64 \
	  -C build-dir="$(BUILD)/windows" -C cmake.toolchain-file="$(CURDIR)/tools/windows.cmake" \
	  -C cmake.define.Python_INCLUDE_DIR="$(TOOLS_PATH)/windows$*/include" \
	  -C cmake.define.Python_LIBRARY="$(TOOLS_PATH)/windows$*/libs/python$(subst .,,$*).lib" \
	  -C cmake.define.Python_SABI_LIBRARY="$(TOOLS_PATH)/windows$*/libs/python3.lib" \
	  -C cmake.define.FETCHCONTENT_SOURCE_DIR_FMT="$(TOOLS_PATH)/sources/fmtlib" \
	  -C cmake.define.FETCHCONTENT_SOURCE_DIR_GLSLANG="$(TOOLS_PATH)/sources/glslang" \
	  -C cmake.define.FETCHCONTENT_SOURCE_DIR_VULKANHEADERS="$(TOOLS_PATH)/sources/vulkan-loader/vulkan-headers"

.PRECIOUS: $(TOOLS)/python%/.created $(TOOLS)/windows%/.created

$(TOOLS)/python%/.created: | conda
	$(CREATE) "$(abspath $(@D))" python=$* pip
	touch $@

$(TOOLS)/windows%/.created: | conda
	CONDA_SUBDIR=win-64 $(CREATE) "$(abspath $(@D))" python=$*
	touch $@

$(TOOLS)/mingw/.created: | conda
	$(CREATE) "$(abspath $(@D))" gxx_impl_win-64 cmake ninja
	touch $@

$(TOOLS)/sources/.created:
	python3 -m tools.debian "$(abspath $(@D))" trixie fmtlib glslang vulkan-loader
	touch $@
