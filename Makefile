GOTEST := go run gotest.tools/gotestsum@v1.13.0 --format pkgname --

.PHONY: build demo test test-interop lint bench

build:
	CGO_ENABLED=0 go build -o bin/ipoibd ./cmd/ipoibd

demo: build
	bin/ipoibd demo

# The summary names each test that was skipped for want of a tool or a privilege.
test:
	$(GOTEST) -timeout 15m ./...

lint:
	go vet -tags interop ./...
	golangci-lint run --build-tags interop
