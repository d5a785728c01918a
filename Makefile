PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PIN := $(BIN)/uv pip compile -q -U --universal --no-header --no-annotate pyproject.toml

.PHONY: demo test test-kafka lint setup model pins

demo: .venv/has-demo
	$(BIN)/pathrank demo

# The integration tests mostly wait for other processes, so three test processes suit even two cores.
test: .venv/has-test
	$(BIN)/pytest -q -n 3 --dist loadfile

# Needs Java 25, mvn, redis-server, openssl, chromium, promtool, haproxy, Node.js 26 and docker-compose.
# .ci/run installs any that is missing.
test-kafka: .venv/has-test
	$(BIN)/pytest -q --kafka -m integration

lint: .venv/has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/has-benchmarks

model: .venv/has-demo
	$(BIN)/python -m pathrank_models.training.synthetic

# Pins what the image installs, and what development installs, to the newest versions that work together.
pins: .venv/has-demo
	$(BIN)/pip install -q uv
	$(PIN) --extra test -o deploy/constraints.txt
	$(PIN) --extra benchmarks -o benchmarks/constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Quix Streams needs older libraries than the image should get, so the benchmarks have pins of their own.
.venv/has-benchmarks: pyproject.toml benchmarks/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c benchmarks/constraints.txt -e '.[benchmarks]'
	touch $@ .venv/has-test .venv/has-demo

.venv/has-%: pyproject.toml deploy/constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c deploy/constraints.txt -e '.[$*]'
	touch $@
