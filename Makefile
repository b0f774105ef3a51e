# Each target sets up what it needs: uv in .tools, then the environment in .venv.
PYTHON ?= python3
# `plan` brings libtpu, as `tpu` does. `make install EXTRAS=tpu` leaves the tools out.
EXTRAS ?= dev,plan
UV := .tools/bin/uv
READY := .venv/.ready-$(EXTRAS)
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/bin:$(PATH)

.PHONY: install demo test test-quick lint

install: $(READY)

demo: $(READY)
	recipes/transformer.sh --demo

test: $(READY)
	.venv/bin/pytest -n 2 --dist loadfile

test-quick: $(READY)
	.venv/bin/pytest -n 2 --dist loadfile -m "not slow"

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

$(UV):
	$(PYTHON) scripts/get_uv.py .tools

$(READY): pyproject.toml fairseq_tpu_startup.pth | $(UV)
	test -x .venv/bin/python || $(UV) venv --python '>=3.10,<3.13' .venv
	$(UV) pip install --python .venv --editable '.[$(EXTRAS)]'
	touch $@
