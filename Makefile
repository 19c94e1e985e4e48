GOTEST := go run gotest.tools/gotestsum@v1.13.0 --format pkgname --

.PHONY: build demo test test-interop test-fabric lint bench soak test-soak

build:
	CGO_ENABLED=0 go build -o bin/ipoibd ./cmd/ipoibd

demo: build
	bin/ipoibd demo

# The summary names each test that was skipped for want of a tool or a privilege.
test:
	$(GOTEST) -timeout 15m ./...

# Boots Linux with Soft-RoCE in QEMU. Needs root, and the packages in .ci/run.
test-interop:
	$(GOTEST) -tags interop -p 1 -timeout 20m ./verbs/ibv ./fabric/internal/interop ./test/interop

# OpenSM on a simulated InfiniBand fabric. Needs root. The lab logs the times that it measures.
test-fabric:
	$(GOTEST) -tags fabric -timeout 4m ./test/ibsim/... ./fabric/sa ./fabric/pathd ./internal/pathquery
	go test -tags fabric -timeout 4m -count 1 -parallel 4 -v ./test/fabric

# Traffic under faults, on the built binary. Needs root, nftables and ethtool. Seed 0 picks a new one.
SOAK_TIME ?= 20m
SOAK_SEED ?= 0
SOAK := go test -tags soak -count 1 -v ./test/soak

soak:
	$(SOAK) -timeout 0 -run TestSoak -soak.time $(SOAK_TIME) -soak.seed $(SOAK_SEED)

# A short soak, and the proof that each of its checks can fail.
test-soak:
	$(SOAK) -timeout 10m -soak.time 20s -soak.seed $(SOAK_SEED)

lint:
	go vet -tags interop,fabric,soak ./...
	golangci-lint run --build-tags interop,fabric,soak

# Needs root, iperf3, sockperf and socat.
bench:
	GOBIN=$(CURDIR)/bin go install golang.zx2c4.com/wireguard@v0.0.0-20261024220952-b3bc704ef0ee
	PATH=$(CURDIR)/bin:$$PATH go test -run '^$$' -bench . -benchtime 5x ./test/speed
