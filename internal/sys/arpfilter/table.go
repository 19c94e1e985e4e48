package arpfilter

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// From <linux/netfilter/nf_tables.h> and <linux/netfilter_arp.h>.
const (
	tableOwner                    = 2
	hookIn     nftables.ChainHook = 0
	hookOut    nftables.ChainHook = 1
)

const (
	// socketBuffer holds a whole transaction, and the answers to it.
	socketBuffer = 8 << 20
	// answerWait is ample: the kernel has answered by the time that a transaction is sent.
	answerWait = 5 * time.Second
)

// table is an nftables table that lasts as long as its socket, and that no other socket may change or flush.
type table struct {
	*nftables.Table
	conn   *nftables.Conn
	socket *netlink.Conn
}

// newTable makes an empty table in the calling thread's network namespace.
func newTable(name string) (_ *table, err error) {
	t := &table{Table: &nftables.Table{Name: name, Family: nftables.TableFamilyARP}}
	t.conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(socket *netlink.Conn) error {
		t.socket = socket
		return nil
	}))
	if err != nil {
		return nil, err
	}
	err = errors.Join(t.socket.SetReadBuffer(socketBuffer), t.socket.SetWriteBuffer(socketBuffer))
	if err == nil {
		err = t.create()
	}
	if err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

// create sends its own transaction, because package nftables leaves out a table's flags.
func (t *table) create() error {
	attrs, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte(t.Name + "\x00")},
		{Type: unix.NFTA_TABLE_FLAGS, Data: binary.BigEndian.AppendUint32(nil, tableOwner)},
	})
	if err != nil {
		return err
	}
	batch := []byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, unix.NFNL_SUBSYS_NFTABLES}
	_, err = t.socket.SendMessages([]netlink.Message{
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_BEGIN, Flags: netlink.Request}, Data: batch},
		{
			Header: netlink.Header{
				Type:  unix.NFNL_SUBSYS_NFTABLES<<8 | unix.NFT_MSG_NEWTABLE,
				Flags: netlink.Request | netlink.Acknowledge | netlink.Create | netlink.Excl,
			},
			Data: append([]byte{byte(t.Family), unix.NFNETLINK_V0, 0, 0}, attrs...),
		},
		{Header: netlink.Header{Type: unix.NFNL_MSG_BATCH_END, Flags: netlink.Request}, Data: batch},
	})
	if err == nil {
		_, err = t.socket.Receive()
	}
	return err
}

// fill replaces what the table holds, in one transaction.
func (t *table) fill(s sides) error {
	chain := func(name string, hook nftables.ChainHook) *nftables.Chain {
		return t.conn.AddChain(&nftables.Chain{
			Table: t.Table, Name: name, Type: nftables.ChainTypeFilter, Hooknum: &hook, Priority: nftables.ChainPriorityFilter,
		})
	}
	r := rules{conn: t.conn, in: chain("input", hookIn), out: chain("output", hookOut)}
	t.conn.FlushTable(t.Table)
	err := errors.Join(
		r.add(s.ours, &nftables.Set{Table: t.Table, ID: 1, Name: "kernel", KeyType: nftables.TypeIPAddr}),
		r.add(s.kernel, &nftables.Set{Table: t.Table, ID: 2, Name: "ipoibd", KeyType: nftables.TypeIPAddr}),
		t.socket.SetReadDeadline(time.Now().Add(answerWait)),
	)
	if err != nil {
		return err
	}
	return t.conn.Flush()
}

func (t *table) close() { _ = t.conn.CloseLasting() }
