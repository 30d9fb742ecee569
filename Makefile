BUILD_PACKAGES = g++ cmake ninja-build ccache libcli11-dev libfmt-dev libyaml-cpp-dev nlohmann-json3-dev \
  libboost-dev libcurl4-openssl-dev
PYTHON = build/venv/bin/python
TRAINER = llamafactory

.PHONY: all run test sanitize lint fuzz cross-check validate measure accuracy benchmark tools clean

all:
	@scripts/install-packages.sh $(BUILD_PACKAGES)
	@test -e build/build.ninja || cmake -S . -B build -G Ninja -DMEMPLAN_TESTS=OFF
	cmake --build build --target memplan memplan_library

run: all
	build/memplan check examples/qwen3-full.yaml --device a100-80gb --devices 8 || test $$? = 1
	build/memplan plan examples/qwen3-full.yaml --device a100-80gb --devices 8 --out build/plan

tools:
	@scripts/install-packages.sh $(BUILD_PACKAGES) catch2 libeigen3-dev python3-dev python3-venv
	cmake -S . -B build -G Ninja -DMEMPLAN_TESTS=ON
	cmake --build build
	@$(MAKE) --no-print-directory build/venv/installed

build/venv/installed: requirements-dev.txt
	python3 -m venv build/venv
	$(PYTHON) -m pip install --quiet -r $<
	touch $@

test: tools
	@scripts/install-packages.sh chromium graphviz
	build/unit_tests
	$(PYTHON) -m pytest -q

sanitize: tools
	cmake -S . -B build-sanitize -G Ninja -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="-O1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
	cmake --build build-sanitize --target memplan
	MEMPLAN_BUILD=build-sanitize ASAN_OPTIONS=exitcode=9 UBSAN_OPTIONS=exitcode=9 $(PYTHON) -m pytest -q \
	  tests/test_properties.py tests/test_inputs.py tests/test_hub.py tests/test_commands_and_adapters.py \
	  tests/test_diagnose.py

fuzz: all
	scripts/fuzz.sh

cross-check: all
	scripts/cross-check.sh

lint: tools
	@scripts/install-packages.sh clang-format clang-tidy
	scripts/lint.sh

validate: tools
ifdef MODEL
	validation/setup.sh transformers
	$(PYTHON) -m validation family "$(MODEL)"
else
	validation/setup.sh $(TRAINER) $(if $(findstring --recent,$(VALIDATE)),transformers)
	$(PYTHON) -m validation random --trainer $(TRAINER) $(VALIDATE)
endif

measure: build/venv/installed
	$(PYTHON) -m validation bundle build/memplan-measure.tar.gz

accuracy: tools
	$(PYTHON) -m validation accuracy
	$(PYTHON) -m validation speed

benchmark: tools
	@scripts/install-packages.sh time
	$(PYTHON) -m benchmarks

clean:
	rm -rf build build-sanitize build-fuzz build-aarch64
