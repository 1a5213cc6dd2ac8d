PYTHON ?= python$(file < .python-version)
BIN := .venv/bin

.PHONY: demo docs furniture furniture-large gpu-report test test-slow

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --upgrade --editable '.[dev]'
	touch $@

shards/synthetic/manifest.json: | .venv/installed
	$(BIN)/python -m cpg3d.shard synthetic --out shards/synthetic

demo: .venv/installed shards/synthetic/manifest.json
	$(BIN)/cpg3d train --config demo
	$(BIN)/cpg3d evaluate runs/demo --data shards/synthetic --views 2 --json out/demo/scores.json --report out/demo/report.html
	$(BIN)/cpg3d reconstruct runs/demo docs/chair.png --out out/demo

data/furniture: | .venv/installed
	$(BIN)/python -m benchmarks.furniture $@ $(LIBRARIES)

shards/furniture/retrievers/v1.safetensors: | data/furniture
	$(BIN)/cpg3d shard --config shards/furniture.yaml

furniture: shards/furniture/retrievers/v1.safetensors
	$(BIN)/cpg3d train --config fast data.path=shards/furniture run.dir=runs/furniture train.epochs=150 train.validate_every_epochs=50
	$(BIN)/cpg3d evaluate runs/furniture --data shards/furniture --views 4 --report out/furniture/report.html

# MODELNET_EXCLUDE and SHAPENET_EXCLUDE list the ids of the shapes that the benchmarks' photos show. By default they
# are searched for in the input directory, in its parent, and among the tests' real data.
CPG3D_TEST_DATA ?= ../shared
find_id_list = $(firstword $(wildcard $(addsuffix /$(3),$(1) $(1)/.. $(CPG3D_TEST_DATA)/$(2))))
MODELNET_EXCLUDE ?= $(call find_id_list,$(MODELNET),modelnet,near_ikea.txt)
SHAPENET_EXCLUDE ?= $(call find_id_list,$(SHAPENET),shapenet,photographed_chairs.txt)

format_source = sources.$(1).root=$(abspath $(wildcard $(2))) $(if $(3),sources.$(1).exclude=$(abspath $(3)))
LARGE_OVERRIDES = $(call format_source,modelnet10,$(MODELNET),$(MODELNET_EXCLUDE))
ifdef SHAPENET
SHAPENET_GRIDS = $(or $(wildcard $(SHAPENET)/ShapeNetVox32),$(SHAPENET))
LARGE_OVERRIDES += $(call format_source,shapenet,$(SHAPENET_GRIDS),$(SHAPENET_EXCLUDE))
else
LARGE_OVERRIDES += sources.shapenet=null
endif
LARGE_DATASET := shards/furniture-large/retrievers/v1.safetensors
LARGE_OVERRIDES_FILE := data/furniture-large.overrides

define warn_of_missing_id_lists
$(if $(MODELNET_EXCLUDE),,@echo "warning: no MODELNET_EXCLUDE=near_ikea.txt: this model's scores on IKEA's photos are not valid, since it trains on near-copies of the products")
$(if $(SHAPENET),$(if $(SHAPENET_EXCLUDE),,@echo "warning: no SHAPENET_EXCLUDE=photographed_chairs.txt: this model's scores on the photos of ShapeNet's chairs are not valid, since it trains on those chairs"))
endef

ifneq ($(filter furniture-large,$(MAKECMDGOALS)),)
ifeq ($(MODELNET),)
$(error usage: make furniture-large MODELNET=DIR [SHAPENET=DIR])
endif
$(foreach path,$(MODELNET) $(SHAPENET),$(if $(wildcard $(path)/.),,$(error $(path): no such directory)))
ifneq ($(and $(wildcard $(LARGE_DATASET)),$(wildcard $(LARGE_OVERRIDES_FILE))),)
ifneq ($(file < $(LARGE_OVERRIDES_FILE)),$(strip $(LARGE_OVERRIDES)))
$(error shards/furniture-large has the inputs in $(LARGE_OVERRIDES_FILE). For others, move it and runs/furniture-large)
endif
endif
endif

$(LARGE_DATASET): | .venv/installed data/furniture
	$(warn_of_missing_id_lists)
	@echo '$(strip $(LARGE_OVERRIDES))' > $(LARGE_OVERRIDES_FILE)
	$(BIN)/cpg3d shard --config shards/furniture-large.yaml $(strip $(LARGE_OVERRIDES))

furniture-large: $(LARGE_DATASET)
	$(BIN)/cpg3d train --config fast data.path=shards/furniture-large run.dir=runs/furniture-large \
		train.epochs=24 optim.name=muon optim.warmup_epochs=1 train.validate_every_epochs=8 train.validation_views=1
	$(BIN)/cpg3d evaluate runs/furniture-large --data shards/furniture-large --views 2 --report out/furniture-large/report.html
	$(warn_of_missing_id_lists)

# REPORT_PYTHON names an interpreter that has the dependencies already, for a node without a network.
gpu-report: $(if $(REPORT_PYTHON),,.venv/installed)
	$(or $(REPORT_PYTHON),$(BIN)/python) -m benchmarks.gpu_report $(REPORT_OPTIONS)

docs: .venv/installed
	$(BIN)/python docs/key_table.py

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2

test-slow: .venv/installed
	$(BIN)/pytest -m slow
