# make.py does the work, so that it needs neither make nor a shell. `make test EXTRA=cuda12` passes EXTRA on to it.
PYTHON ?= python3

.PHONY: demo test lint proto docs
.NOTPARALLEL:

demo test lint proto docs:
	@$(PYTHON) make.py $@
