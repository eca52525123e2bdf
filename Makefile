MODULE  := github.com/exascaler-csi/exascaler-csi
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
IMAGE   ?= localhost/exascaler-csi:$(VERSION)
LDFLAGS := -X main.version=$(VERSION) -X main.agentImage=$(IMAGE)

export CGO_ENABLED := 0

# The race detector needs a C compiler, which the product does not.
RACE := $(if $(or $(CI),$(shell command -v $$(go env CC))),-race)

.PHONY: help build demo test lint test-lustre bench

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build the static programs into bin/
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

demo: ## Take a volume through its life on a temporary directory
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/exascaler-csi
	bin/exascaler-csi check

test: ## Run the unit, property, fault and csi-sanity tests
	$(if $(RACE),,@echo 'No C compiler: skipping the race detector.')
	CGO_ENABLED=$(if $(RACE),1,0) go test $(RACE) -timeout 20m ./...

lint: ## Run golangci-lint and go vet on all code
	golangci-lint run ./...
	go vet -tags e2e,lustre,bench ./...

test-lustre: ## Build the Lustre tests into bin/lustre-tests/, and run them if LUSTRE_SOURCE=NIDS:/fs is given
	go build -ldflags '$(LDFLAGS)' -o bin/lustre-tests/ ./cmd/exascaler-csi
	go test -c -tags lustre,bench -o bin/lustre-tests/ ./test/sanity ./test/lustre ./test/bench ./pkg/internal/tree
	cp test/lustre/run.sh bin/lustre-tests/run
	$(if $(LUSTRE_SOURCE),bin/lustre-tests/run '$(LUSTRE_SOURCE)',@echo 'On a Lustre client, as root: bin/lustre-tests/run NIDS:/fs')

bench: ## Measure speed against the standard tools, on Lustre if LUSTRE_SOURCE is given
	LUSTRE_SOURCE='$(LUSTRE_SOURCE)' go test -tags bench -run '^$$' -bench . -benchtime 1x -timeout 2h ./test/bench
