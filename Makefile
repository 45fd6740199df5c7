PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test benchmarks protos

demo: .venv/runtime-installed
	$(BIN)/attnpolicy demo

test: .venv/dev-installed
	@if command -v npm >/dev/null; then cd examples/node && npm install --silent; fi  # without it, one test is skipped
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile

# make benchmarks ARGS="serving soak", or ARGS=--list
benchmarks: .venv/dev-installed
	@$(BIN)/python benchmarks/all.py $(ARGS)

protos: .venv/dev-installed
	$(BIN)/python -m grpc_tools.protoc -Iattnpolicy/_rpc=protos --python_out=. --pyi_out=. protos/policy.proto
	$(BIN)/python -m grpc_tools.protoc -Iattnpolicy/_rpc=protos -oattnpolicy/_rpc/inference.binpb protos/inference.proto

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "attnpolicy needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/runtime-installed: pyproject.toml | $(BIN)/pip
	@echo "Installing attnpolicy into .venv (once)"
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/dev-installed: pyproject.toml constraints-dev.txt | $(BIN)/pip
	@echo "Installing attnpolicy, PyTorch and the test tools into .venv (once)"
	$(BIN)/pip install --quiet -c constraints-dev.txt -e '.[train,dev]'
	@touch $@ .venv/runtime-installed
