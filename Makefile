GOTEST := go run gotest.tools/gotestsum@v1.13.0 --format pkgname --

.PHONY: build demo test test-interop test-fabric lint bench

build:
	CGO_ENABLED=0 go build -o bin/ipoibd ./cmd/ipoibd

demo: build
	bin/ipoibd demo

# OpenSM on a simulated InfiniBand fabric. Needs root. The lab logs the times that it measures.
test-fabric:
	$(GOTEST) -tags fabric -timeout 4m ./test/ibsim/... ./fabric/sa ./fabric/pathd ./internal/pathquery
	go test -tags fabric -timeout 4m -count 1 -parallel 4 -v ./test/fabric

# The summary names each test that was skipped for want of a tool or a privilege.
test:
	$(GOTEST) -timeout 15m ./...

lint:
	go vet -tags interop,fabric ./...
	golangci-lint run --build-tags interop,fabric

# Needs root, iperf3, sockperf and socat.
bench:
	GOBIN=$(CURDIR)/bin go install golang.zx2c4.com/wireguard@v0.0.0-20261024220952-b3bc704ef0ee
	PATH=$(CURDIR)/bin:$$PATH go test -run '^$$' -bench . -benchtime 5x ./test/speed
