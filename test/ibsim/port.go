package ibsim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"time"

	"github.com/vishvananda/netns"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/verbs"
)

// ibsim's UDP protocol. Control messages are in the machine's byte order.
const (
	controlPort = 7070
	controlLen  = 80
	magic       = 0xdeadbeef
	opAttach    = 1
	opDetach    = 2
	frameHeader = 32
	patience    = 10 * time.Second
)

var (
	server = netip.MustParseAddr("198.18.0.1") // in the simulator's namespace only
	be     = binary.BigEndian
	native = binary.NativeEndian
)

// Packet is a MAD that came to QP 1. ibsim carries no GRH, SL or P_Key.
type Packet struct {
	From verbs.Source
	MAD  []byte // OpenSM's answers end with their record
}

// Port is one of the simulator's ten clients, OpenSM included. Its methods may be
// called from any goroutine. The top 16 bits of a request's TID are overwritten.
type Port struct {
	// MADs delivers what arrives, and is closed with the port. Past 4096 unread, more are dropped.
	MADs <-chan Packet

	control, data *net.UDPConn
	slot          uint32
	closing       sync.Once

	smpLock sync.Mutex
	smpTID  uint32
	smps    chan []byte
}

// Attach connects to the port of a node until the test ends. Only one client of a
// node may listen, and that one receives the requests that are sent to the node.
func (s *Subnet) Attach(node string, listen bool) *Port {
	s.t.Helper()
	mads := make(chan Packet, 4096)
	p := &Port{MADs: mads, smps: make(chan []byte, 16)}
	if err := p.open(s.pid()); err != nil {
		s.t.Fatalf("opening sockets beside ibsim: %v", err)
	}
	request := make([]byte, 12, 64)
	native.PutUint32(request, uint32(p.data.LocalAddr().(*net.UDPAddr).Port))
	native.PutUint32(request[4:], uint32(verbs.GSIQPN))
	if listen {
		native.PutUint32(request[8:], 1)
	}
	slot, err := p.call(opAttach, append(request, node...))
	if err != nil {
		s.t.Fatalf("attaching to %s: %v", node, err)
	}
	p.slot = slot
	s.t.Cleanup(p.Close)
	go p.receive(mads)
	return p
}

// open makes the sockets inside the namespace of a process.
func (p *Port) open(pid int) error {
	ns, err := netns.GetFromPid(pid)
	if err != nil {
		return err
	}
	defer func() { _ = ns.Close() }()
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer func() { _ = home.Close() }()
	if err := netns.Set(ns); err != nil {
		return err
	}
	local := &net.UDPAddr{IP: server.AsSlice()}
	var controlErr, dataErr error
	p.control, controlErr = net.DialUDP("udp4", local, &net.UDPAddr{IP: local.IP, Port: controlPort})
	p.data, dataErr = net.ListenUDP("udp4", local)
	if err := errors.Join(controlErr, dataErr, netns.Set(home)); err != nil {
		return err // the thread stays locked, and ends with the test
	}
	runtime.UnlockOSThread()
	return p.data.SetReadBuffer(4 << 20)
}

// call makes a control request, and returns the first word of the answer.
func (p *Port) call(op uint32, data []byte) (uint32, error) {
	m := make([]byte, controlLen)
	for i, word := range []uint32{magic, p.slot, op, controlLen - 16} {
		native.PutUint32(m[4*i:], word)
	}
	copy(m[16:], data)
	_ = p.control.SetDeadline(time.Now().Add(patience))
	if _, err := p.control.Write(m); err != nil || op == opDetach {
		return 0, err
	}
	if _, err := p.control.Read(m); err != nil {
		return 0, err
	}
	if native.Uint32(m[8:]) != op {
		return 0, errors.New("ibsim refuses: no such node, no free slot, or a second listener")
	}
	return native.Uint32(m[16:]), nil
}

// Close frees the client's slot.
func (p *Port) Close() {
	p.closing.Do(func() {
		_, _ = p.call(opDetach, nil) // if that fails, opensm-sim frees it when it needs one
		_ = p.control.Close()
		_ = p.data.Close()
	})
}

// Send sends a MAD to QP 1 of a LID. If no port has that LID, it is lost.
func (p *Port) Send(to verbs.LID, payload []byte) error { return p.send(to, verbs.GSIQPN, payload) }

func (p *Port) send(to verbs.LID, qp verbs.QPN, payload []byte) error {
	if len(payload) > mad.Len {
		return fmt.Errorf("ibsim cannot carry %d bytes", len(payload))
	}
	frame := make([]byte, frameHeader+mad.Len)
	be.PutUint16(frame, uint16(to))
	if to == verbs.PermissiveLID { // otherwise ibsim fills in the source
		be.PutUint16(frame[4:], uint16(to))
	}
	be.PutUint32(frame[8:], uint32(qp))
	be.PutUint32(frame[12:], uint32(qp))
	be.PutUint64(frame[24:], uint64(len(payload)))
	copy(frame[frameHeader:], payload)
	_, err := p.data.WriteToUDPAddrPort(frame, netip.AddrPortFrom(server, uint16(controlPort+1+p.slot)))
	return err
}

func (p *Port) receive(mads chan<- Packet) {
	defer close(mads)
	for {
		frame := make([]byte, frameHeader+mad.Len)
		if _, err := p.data.Read(frame); err != nil {
			return
		}
		payload := frame[frameHeader:][:min(be.Uint64(frame[24:]), mad.Len)]
		switch {
		case be.Uint32(frame[16:]) != 0: // our own MAD, which could not be delivered
		case mad.Class(frame[frameHeader+1]) == classDirected:
			offer(p.smps, frame[frameHeader:])
		default:
			offer(mads, Packet{verbs.Source{LID: verbs.LID(be.Uint16(frame[4:])), QPN: verbs.GSIQPN}, payload})
		}
	}
}

func offer[T any](queue chan<- T, v T) {
	select {
	case queue <- v:
	default:
	}
}
