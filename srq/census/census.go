// Package census lists the host's TCP connections with their receive windows,
// through an eBPF iterator. It tells [srq.Queue] what packets cannot: the window
// scale of connections older than the daemon, and which connections are gone.
package census

//go:generate go tool bpf2go -no-global-types -tags linux sockets sockets.c -- -Wall -Werror

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"runtime/debug"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/srq"
)

// Census is a loaded iterator. It costs nothing between calls of Take.
type Census struct{ iter *link.Iter }

// Open loads the iterator. Its error is one line, with the cause and the cure,
// and will be the same on every further try.
func Open() (*Census, error) {
	iter, err := attach()
	// Loading decodes the kernel's type information, which is not needed again.
	debug.FreeOSMemory()
	switch {
	case err == nil:
		return &Census{iter}, nil
	case errors.Is(err, os.ErrPermission) && !rejected(err):
		return nil, fmt.Errorf("the eBPF socket census needs CAP_BPF and CAP_PERFMON, outside any user namespace: %w", os.ErrPermission)
	default:
		return nil, fmt.Errorf("the eBPF socket census needs Linux 5.9 or later, built with CONFIG_DEBUG_INFO_BTF: %w", err)
	}
}

// rejected reports whether the verifier has refused the program, which it does with EACCES.
func rejected(err error) bool {
	refusal, ok := errors.AsType[*ebpf.VerifierError](err)
	return ok && len(refusal.Log) > 0
}

func attach() (*link.Iter, error) {
	var objects socketsObjects
	if err := loadSocketsObjects(&objects, nil); err != nil {
		return nil, err
	}
	defer func() { _ = objects.Close() }() // the link keeps the program
	return link.AttachIter(link.IterOptions{Program: objects.IpoibdCensus})
}

// Take lists the connected sockets in the network namespace of the calling
// thread. It walks the kernel's whole table, so it does not belong on a packet loop.
func (c *Census) Take() ([]srq.Socket, error) {
	file, err := c.iter.Open()
	if err != nil {
		return nil, fmt.Errorf("starting a socket census: %w", err)
	}
	defer func() { _ = file.Close() }()

	var sockets []srq.Socket
	var record [recordLen]byte
	for r := bufio.NewReaderSize(file, 32<<10); ; {
		switch _, err := io.ReadFull(r, record[:]); {
		case errors.Is(err, io.EOF):
			return sockets, nil
		case errors.Is(err, unix.EAGAIN):
			continue // a million sockets in a row gave no record
		case err != nil:
			return nil, fmt.Errorf("reading a socket census: %w", err)
		}
		sockets = append(sockets, decode(&record))
	}
}

// Close unloads the iterator.
func (c *Census) Close() error { return c.iter.Close() }

// recordLen is the size of struct record in sockets.c.
const recordLen = 48

func decode(r *[recordLen]byte) srq.Socket {
	order := binary.NativeEndian
	return srq.Socket{
		Local:      netip.AddrPortFrom(netip.AddrFrom16([16]byte(r[0:])).Unmap(), order.Uint16(r[40:])),
		Remote:     netip.AddrPortFrom(netip.AddrFrom16([16]byte(r[16:])).Unmap(), order.Uint16(r[42:])),
		Next:       order.Uint32(r[32:]),
		Edge:       order.Uint32(r[36:]),
		MSS:        order.Uint16(r[44:]),
		Scale:      r[46],
		PeerClosed: r[47] != 0,
	}
}
