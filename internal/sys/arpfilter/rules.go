package arpfilter

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// format is the length of a link's addresses, on which the layout of its ARP packets depends (RFC 826).
type format uint32

func (f format) senderIP() uint32 { return 8 + uint32(f) }
func (f format) targetIP() uint32 { return f.senderIP() + 4 + uint32(f) }

// maxElements is how many addresses go in one message, whose attributes have 16-bit lengths.
const maxElements = 2048

const register = 1

// rules adds to a transaction.
type rules struct {
	conn    *nftables.Conn
	in, out *nftables.Chain
}

// add does for a side's foreign addresses alone what the sysctls arp_ignore=1 and arp_announce=2 do for all.
func (r rules) add(s side, foreign *nftables.Set) error {
	if err := r.setElements(foreign, s.foreign); err != nil {
		return err
	}
	isForeign := func(offset uint32) []expr.Any {
		return []expr.Any{load(offset, 4), &expr.Lookup{SourceRegister: register, SetName: foreign.Name, SetID: foreign.ID}}
	}
	for _, l := range s.links {
		f := l.format
		r.rule(r.in, isRequestOn(expr.MetaKeyIIF, l.index), isForeign(f.targetIP()), []expr.Any{&expr.Verdict{Kind: expr.VerdictDrop}})

		// A request teaches peers where its sender is. So it must name an address of its own link:
		// one in the target's subnet, or else the first, or else none, as a probe does (RFC 5227).
		leaving := slices.Concat(isRequestOn(expr.MetaKeyOIF, l.index), isForeign(f.senderIP()))
		first := netip.IPv4Unspecified()
		if len(l.addrs) > 0 {
			first = l.addrs[0].Addr()
		}
		for _, own := range onePerSubnet(l.addrs) {
			if own.Addr() != first {
				r.rule(r.out, leaving, isWithin(f.targetIP(), own), store(f.senderIP(), own.Addr()))
			}
		}
		r.rule(r.out, leaving, store(f.senderIP(), first))
	}
	return nil
}

func (r rules) setElements(set *nftables.Set, addrs []netip.Addr) error {
	if err := r.conn.AddSet(set, nil); err != nil {
		return err
	}
	r.conn.FlushSet(set)
	for some := range slices.Chunk(addrs, maxElements) {
		var elements []nftables.SetElement
		for _, addr := range some {
			elements = append(elements, nftables.SetElement{Key: addr.AsSlice()})
		}
		if err := r.conn.SetAddElements(set, elements); err != nil {
			return err
		}
	}
	return nil
}

func (r rules) rule(chain *nftables.Chain, parts ...[]expr.Any) {
	r.conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: slices.Concat(parts...)})
}

// onePerSubnet returns the first address of each subnet that has room for a neighbour.
func onePerSubnet(addrs []netip.Prefix) (firsts []netip.Prefix) {
	seen := map[netip.Prefix]bool{}
	for _, a := range addrs {
		if !a.IsSingleIP() && !seen[a.Masked()] {
			seen[a.Masked()], firsts = true, append(firsts, a)
		}
	}
	return firsts
}

func load(offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: length}
}

func equals(data []byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: register, Data: data} }

func isRequestOn(direction expr.MetaKey, index int) []expr.Any {
	const operation, request = 6, 1
	return []expr.Any{
		&expr.Meta{Key: direction, Register: register}, equals(binary.NativeEndian.AppendUint32(nil, uint32(index))),
		load(operation, 2), equals([]byte{0, request}),
	}
}

func isWithin(offset uint32, subnet netip.Prefix) []expr.Any {
	return []expr.Any{
		load(offset, 4),
		&expr.Bitwise{SourceRegister: register, DestRegister: register, Len: 4, Mask: net.CIDRMask(subnet.Bits(), 32), Xor: make([]byte, 4)},
		equals(subnet.Masked().Addr().AsSlice()),
	}
}

func store(offset uint32, addr netip.Addr) []expr.Any {
	return []expr.Any{
		&expr.Immediate{Register: register, Data: addr.AsSlice()},
		&expr.Payload{OperationType: expr.PayloadWrite, SourceRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4},
	}
}
