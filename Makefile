# Go's cache of results does not see the sources of a binary that a test builds, hence -count.
GOTESTSUM := go run gotest.tools/gotestsum@v1.13.0
GOTEST := $(GOTESTSUM) --format pkgname -- -count 1
# Tests that wait for real kernels and emulated guests can be starved on a busy machine. With RERUNS=1, one that
# fails is run once more by itself, and the first failure stays in the output. Races and soaks never are.
RERUNS ?= 0
suite = $(GOTESTSUM) --format pkgname --rerun-fails=$(RERUNS) --rerun-fails-max-failures=12 --rerun-fails-abort-on-data-race --packages='$(1)' $(2) -- -count=1
VERBOSE := --format standard-verbose
NFPM := go run github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
ARCHES ?= amd64 arm64
DIST ?= dist

.PHONY: build demo package image test test-interop test-ib test-fabric test-race test-upgrade test-package test-long lint bench soak test-soak

build:
	CGO_ENABLED=0 go build -o bin/ipoibd ./cmd/ipoibd

demo: build
	bin/ipoibd demo

# A deb and an rpm for each of ARCHES, which replace those in DIST, so that a wildcard finds one.
# Their version is the binary's, which Go takes from git, unless VERSION is set.
package: export STAGE := $(DIST)/stage
package: export CGO_ENABLED := 0
package:
	rm -f $(DIST)/ipoibd_*.deb $(DIST)/ipoibd-*.rpm
	mkdir -p $(STAGE)
	go run ./cmd/ipoibd man >$(STAGE)/ipoibd.8
	gzip -9nf $(STAGE)/ipoibd.8
	set -e; for ARCH in $(ARCHES); do \
		GOARCH=$$ARCH go build -buildvcs=auto -ldflags=-w -o $(STAGE)/$$ARCH/ipoibd ./cmd/ipoibd; \
		built=$$(go version -m $(STAGE)/$$ARCH/ipoibd | awk '$$1 == "mod" { print $$3 ~ /^v/ ? $$3 : "0.0.0" }'); \
		for format in deb rpm; do \
			ARCH=$$ARCH VERSION=$${VERSION:-$$built} $(NFPM) package -f packaging/nfpm.yaml -p $$format -t $(DIST); \
		done; \
	done
	rm -r $(STAGE)

# A container image for this machine's architecture, as an OCI archive in DIST. Needs apt and umoci.
IMAGE ?= localhost/ipoibd:latest

image: export CGO_ENABLED := 0
image:
	go build -buildvcs=auto -ldflags=-w -o $(DIST)/ipoibd ./cmd/ipoibd
	packaging/build-image $(DIST)/ipoibd $(IMAGE) $(DIST)/ipoibd-image.tar
	rm $(DIST)/ipoibd

# The summary names each test that was skipped for want of a tool or a privilege.
test:
	$(call suite,./...) -timeout 15m

# Boots Linux with Soft-RoCE in QEMU. Needs root, and the packages in .ci/run.
test-interop:
	$(call suite,./verbs/ibv ./fabric/internal/interop ./test/interop) -tags interop -p 1 -timeout 20m

# Boots two Linux guests on an emulated InfiniBand cable, with ib_ipoib and OpenSM. Needs the same.
test-ib:
	$(call suite,./test/ib,$(VERBOSE)) -tags ib -timeout 50m

# OpenSM on a simulated InfiniBand fabric. Needs root. The lab logs the times that it measures.
test-fabric:
	$(call suite,./test/ibsim/... ./fabric/sa ./fabric/pathd ./internal/app/pathquery) -tags fabric -timeout 4m
	$(call suite,./test/fabric,$(VERBOSE)) -tags fabric -timeout 4m -parallel 4

# The race detector, on the packages that share memory between goroutines; the protocol machines and
# their simulations have only one. The datapath's loops and verbs/ibv are covered inside the built binary,
# by tests that change or read a daemon while it carries traffic, and by a short soak. Needs what test-ib does.
RACE_PACKAGES := ./cmd/... ./tuntap ./fabric/umad ./srq/census ./bench/internal/pair ./datapath/internal/loop \
	$(addprefix ./internal/app/,control daemon host loglimit metrics names stall) \
	$(addprefix ./internal/sys/,arpfilter dl namespace poll underlay) ./internal/wire/relay
RACE_E2E := Queues|Workers|InOrder|Reload|SIGHUP|TestStatus$$|Metrics|MoveToAnother|CarrierGoes|GuestMoves|ExitLeaves|BroadcastAndMulticast|ComesLate|ChildrenCome

test-race:
	$(call suite,$(RACE_PACKAGES)) -race -timeout 10m
	$(call suite,./test/e2e) -race -timeout 10m -run='$(RACE_E2E)'
	$(call suite,./test/ib) -race -timeout 10m -tags ib -run=TestWorkersBetweenDaemons
	$(GOTEST) -race -timeout 10m -tags soak -run 'TestSoak$$' ./test/soak -soak.time 20s -soak.slack 10

# This tree beside the last release, which is built from git's history. Needs root.
RELEASE ?= a3e66f8

test-upgrade:
	rm -rf bin/release && mkdir -p bin/release
	git archive $(RELEASE) | tar -x -C bin/release
	cd bin/release && CGO_ENABLED=0 go build -buildvcs=false -o ../ipoibd-release ./cmd/ipoibd
	rm -r bin/release
	$(call suite,./test/e2e) -tags upgrade -run=Upgrade -args -release $(CURDIR)/bin/ipoibd-release

# Traffic under faults, on the built binary. Needs root, nftables and ethtool. Seed 0 picks a new one.
SOAK_TIME ?= 20m
SOAK_SEED ?= 0
SOAK := go test -tags soak -count 1 -v ./test/soak

soak:
	$(SOAK) -timeout 0 -run TestSoak -soak.time $(SOAK_TIME) -soak.seed $(SOAK_SEED)

# A short soak, and the proof that each of its checks can fail.
test-soak:
	$(SOAK) -timeout 10m -soak.time 20s -soak.slack 10 -soak.seed $(SOAK_SEED)

# The trials that take minutes each, and so are not in CI. Needs what test-ib does.
test-long:
	go test -tags ib,long -p 1 -timeout 60m -count 1 -v -run '^TestLong' ./test/e2e ./test/ib

# Builds the packages and the image, and runs them in containers. Needs root, and the programs in .ci/run.
test-package:
	$(call suite,./test/packaging,$(VERBOSE)) -tags packaging -timeout 15m

lint:
	go vet -tags interop,ib,fabric,soak,packaging,upgrade,long ./...
	golangci-lint run --build-tags interop,ib,fabric,soak,packaging,upgrade,long

# Needs root, iperf3, sockperf and socat.
bench: build
	GOBIN=$(CURDIR)/bin go install golang.zx2c4.com/wireguard@v0.0.0-20261024220952-b3bc704ef0ee
	PATH=$(CURDIR)/bin:$$PATH bin/ipoibd bench compare --check --json bin/compare.json --html bin/compare.html
