# Each target sets up what it needs: uv in .tools, then the environment in .venv.
PYTHON ?= python3
# libtpu comes only where there are chips, or with `EXTRAS=dev,plan` or `EXTRAS=tpu`.
EXTRAS ?= dev
UV := .tools/bin/uv
READY := .venv/.ready-$(EXTRAS)
HAS_CHIPS := .venv/bin/python -c 'import fairseq_tpu.machine.chips as c; exit(not c.count_tpu_chips())'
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
	.venv/bin/lint-imports

$(UV):
	$(PYTHON) scripts/get_uv.py .tools

$(READY): pyproject.toml fairseq_tpu_startup.pth | $(UV)
	test -x .venv/bin/python || $(UV) venv --python '>=3.11,<3.14' .venv
	$(UV) pip install --python .venv --editable '.[$(EXTRAS)]'
	if $(HAS_CHIPS); then $(UV) pip install --python .venv --editable '.[tpu]'; fi
	touch $@
