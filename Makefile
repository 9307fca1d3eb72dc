PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
GPU_TESTS := -m gpu tests/gpu tests/capture/test_capture.py tests/capture/test_capture_loops.py \
	tests/capture/test_capture_merging.py tests/capture/test_capture_batched.py \
	tests/capture/test_capture_compiled.py tests/capture/test_capture_scan.py \
	tests/containers/test_shared.py tests/containers/test_top_k.py tests/containers/test_nested.py \
	tests/containers/test_routed_rows.py tests/containers/test_custom_backward.py tests/batching \
	tests/optim/test_members.py tests/optim/test_kept_state.py
RAY_HOME := $(HOME)/.ray

.PHONY: train quick test nullcuda lint docs bench soak gpu prometheus grafana

train: .venv/.installed
	$(BIN)/python scripts/train.py +placement=fractional $(ARGS)

# All that needs no Ray, browser, compiler or server.
quick: .venv/.dev
	CC=false $(BIN)/python -m pytest -m "not slow" --numprocesses auto --maxprocesses 8 $(ARGS)

test: lint docs
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)
	$(MAKE) nullcuda

# The GPU tests, on two null devices. Status 77 says that those cannot be set up here, and why.
nullcuda: .venv/.dev
	NULLCUDA_DEVICES=2 tests/nullcuda/run -m pytest $(GPU_TESTS) --numprocesses 2 --dist loadfile $(ARGS) \
		|| test $$? = 77

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tests/support/private_names.py

# The manual with its API reference, in build/docs. A broken link fails it.
docs: .venv/.dev
	$(BIN)/mkdocs build --strict --quiet

bench: .venv/.peers
	$(BIN)/python -m benchmarks --output runs/benchmarks $(ARGS)

soak: .venv/.installed
	$(BIN)/python -m benchmarks.soak $(ARGS)

# With the Python at hand: it needs only torch, NumPy and pytest. The commands are tested too if Ray is there.
gpu:
	$(PYTHON) -m pytest $(GPU_TESTS)
	$(PYTHON) -m benchmarks --gpu

# Prometheus reads paths relative to its configuration, so that goes beside Ray's token.
prometheus:
	mkdir -p "$(RAY_HOME)/orchestrator"
	cp dashboards/prometheus.yml "$(RAY_HOME)/orchestrator-prometheus.yml"
	prometheus --config.file="$(RAY_HOME)/orchestrator-prometheus.yml" --storage.tsdb.path=runs/prometheus \
		--web.listen-address=127.0.0.1:9090

grafana:
	ORCHESTRATOR_DASHBOARDS="$(CURDIR)/dashboards/grafana" GF_PATHS_PROVISIONING="$(CURDIR)/dashboards/grafana/provisioning" \
		GF_PATHS_DATA="$(CURDIR)/runs/grafana" GF_SERVER_HTTP_ADDR=127.0.0.1 \
		grafana server --homepath $(or $(GRAFANA_HOME),/usr/share/grafana)

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(PIP) --editable '.[dev,onnx]'
	touch $@

.venv/.peers: .venv/.installed
	$(PIP) --editable '.[onnx,pretrained,peers]'
	touch $@
