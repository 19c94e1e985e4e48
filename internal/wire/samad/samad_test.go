package samad

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/ipoibd/ipoibd/fabric/mad"
	"github.com/ipoibd/ipoibd/test/abi"
	"github.com/ipoibd/ipoibd/verbs"
)

// captured is a MAD of testdata/opensm.txt, and what the capture says of it.
type captured struct {
	name    string
	sent    bool
	header  string
	records []string
	wire    []byte
}

func capture(t testing.TB) (all []*captured) {
	text, err := os.ReadFile("testdata/opensm.txt")
	if err != nil {
		t.Fatal(err)
	}
	var name string
	var m *captured
	for line := range strings.Lines(string(text)) {
		switch word, rest, _ := strings.Cut(strings.TrimSpace(line), " "); word {
		case "##":
			name, _, _ = strings.Cut(rest, ":")
		case "send", "recv":
			m = &captured{name: name + "/" + word, sent: word == "send", header: rest}
			all = append(all, m)
		case "fields":
			m.records = append(m.records, rest)
		case "hex":
			if m.wire, err = hex.AppendDecode(m.wire, []byte(rest)); err != nil {
				t.Fatal(err)
			}
		}
	}
	return all
}

// fields are values under the capture's names.
type fields map[string]any

func (f fields) check(t *testing.T, line string, ignore ...string) {
	t.Helper()
	for _, name := range ignore {
		f[name] = nil
	}
	for pair := range strings.FieldsSeq(line) {
		name, want, _ := strings.Cut(pair, "=")
		value, known := f[name]
		got := fmt.Sprintf("%d", value)
		switch v := value.(type) {
		case verbs.GID:
			got = v.String()
		case bool:
			got = fmt.Sprint(bit(v))
		}
		if n, err := strconv.ParseUint(want, 0, 64); err == nil {
			want = fmt.Sprint(n)
		}
		if !known || value != nil && got != want {
			t.Errorf("%s is %s, want %s", name, got, want)
		}
	}
}

func decode(attribute mad.Attribute, b []byte) (Record, fields, error) {
	switch attribute {
	case AttrPath:
		r, err := ParsePath(b)
		return r, fields{
			"dgid": r.DGID, "sgid": r.SGID, "dlid": r.DLID, "slid": r.SLID, "flow": r.FlowLabel, "hop": r.HopLimit, "tclass": r.TrafficClass,
			"reversible": r.Reversible, "numpath": r.NumPath, "pkey": r.PKey, "sl": r.SL, "mtusel": r.MTUSelector, "mtu": r.MTU,
			"ratesel": r.RateSelector, "rate": r.Rate, "lifesel": r.LifeSelector, "life": r.PacketLife,
		}, err
	case AttrMember:
		r, err := ParseMember(b)
		return r, fields{
			"mgid": r.MGID, "portgid": r.PortGID, "qkey": r.QKey, "mlid": r.MLID, "mtusel": r.MTUSelector, "mtu": r.MTU, "tclass": r.TrafficClass,
			"pkey": r.PKey, "ratesel": r.RateSelector, "rate": r.Rate, "lifesel": r.LifeSelector, "life": r.PacketLife, "sl": r.SL,
			"flow": r.FlowLabel, "hop": r.HopLimit, "scope": r.Scope, "join": r.JoinState,
		}, err
	case AttrInformInfo:
		r, err := ParseInform(b)
		return r, fields{
			"gid": r.GID, "lidbegin": r.FirstLID, "lidend": r.LastLID, "generic": r.Generic, "subscribe": r.Subscribe, "type": r.Type,
			"trap": r.Trap, "qpn": r.QPN, "resptime": r.ResponseTime, "producer": r.Producer,
		}, err
	case AttrNotice:
		n, err := ParseNotice(b)
		return n, fields{
			"generic": n.Generic, "type": n.Type, "producer": n.Producer, "trap": n.Trap,
			"issuerlid": n.IssuerLID, "gid": n.Subject(), "issuergid": n.IssuerGID,
		}, err
	default:
		return nil, nil, nil
	}
}

func TestReproducesOpenSM(t *testing.T) {
	mads, records := capture(t), 0
	for _, c := range mads {
		t.Run(c.name, func(t *testing.T) {
			m, err := Parse(c.wire)
			if err != nil {
				t.Fatal(err)
			}
			fields{
				"len": len(c.wire), "class": mad.ClassSA, "method": m.Method, "status": m.Status, "tid": m.TID,
				"attr": m.Attribute, "attroffset": m.Stride / 8, "compmask": m.Mask,
			}.check(t, c.header, "peerlid", "rmpp")

			data := m.Data
			m.Data = nil
			for i, line := range c.records {
				r, values, err := decode(m.Attribute, data[i*m.Stride:])
				if err != nil {
					t.Fatal(err)
				} else if r == nil {
					break
				}
				values.check(t, line)
				m.Data = r.Append(m.Data)
				records++
			}

			got, want := m.MAD(), bytes.Clone(c.wire)
			clear(want[mad.HeaderLen:headerOffset]) // the RMPP header
			if !c.sent {                            // OpenSM leaves what follows its records unwritten
				want = want[:dataOffset+len(m.Data)]
			}
			if !bytes.HasPrefix(got[:], want) {
				t.Errorf("encoded\n%x, want\n%x", got, want)
			}
		})
	}
	if t.Logf("%d MADs with %d records", len(mads), records); records < 50 {
		t.Error("the capture was not read whole")
	}
}

func TestConstantsAreRdmaCores(t *testing.T) {
	h := &abi.Header{Name: "infiniband/umad_sa_mcm.h"}
	for name, value := range map[string]Mask{
		"MGID": MemberMGID, "PORT_GID": MemberPortGID, "QKEY": MemberQKey, "TCLASS": MemberTrafficClass, "PKEY": MemberPKey,
		"SL": MemberSL, "FLOW_LABEL": MemberFlowLabel, "HOP_LIMIT": MemberHopLimit, "JOIN_STATE": MemberJoinState,
	} {
		h.Equal("UMAD_SA_MCM_COMP_MASK_"+name, uint64(value))
	}
	h.Equal("(UMAD_SA_MCM_COMP_MASK_MTU_SEL | UMAD_SA_MCM_COMP_MASK_MTU)", uint64(MemberMTU))
	h.Equal("(UMAD_SA_MCM_COMP_MASK_RATE_SEL | UMAD_SA_MCM_COMP_MASK_RATE)", uint64(MemberRate))
	h.Equal("UMAD_SA_MCM_JOIN_STATE_SEND_ONLY_NON_MEMBER", uint64(SendOnly))
	h.Check(t)
}

// The capture has zero in these fields.
func TestFieldsLieWhereTheyShould(t *testing.T) {
	for _, c := range []struct {
		record Record
		from   int
		want   string
	}{
		{PathRecord{Raw: true, FlowLabel: 0xabcde, HopLimit: 0x12, TrafficClass: 0x34, QoSClass: 0x567, SL: 8}, 44, "8abcde12340000005678"},
		{MemberRecord{SL: 9, FlowLabel: 0xabcde, HopLimit: 0x12, Scope: 5, JoinState: SendOnly, Proxy: true}, 44, "9abcde1254800000"},
		{MemberRecord{TrafficClass: 0x34}, 39, "34"},
		{UnPath{SLID: 0x0102, DLID: 0x0304, PKey: 0x8005, TrafficClass: 6, SL: 7, Mask: 0x1f}.Notice(), 0, "83000004004400000000" + "0102030480050607001f00"},
	} {
		if got := hex.EncodeToString(c.record.Append(nil)[c.from:]); !strings.HasPrefix(got, c.want) {
			t.Errorf("%+v: got %s, want %s", c.record, got, c.want)
		}
	}
	const key = 0x0102030405060708
	m := Message{Header: Header{SMKey: key}}.MAD()
	if back, _ := Parse(m[:]); be.Uint64(m[36:]) != key || back.SMKey != key {
		t.Errorf("the SM_Key is not whole in %x", m)
	}
}

func TestUnPathWildcards(t *testing.T) {
	path := verbs.Path{SLID: 1, DLID: 2, PKey: 0x0003, TrafficClass: 4, SL: 5}
	rapid.Check(t, func(t *rapid.T) {
		mask, differing := rapid.Uint16().Draw(t, "mask"), rapid.Uint16Range(0, 31).Draw(t, "differing")
		off := func(field int) uint8 { return uint8(differing >> field & 1) }
		u := UnPath{verbs.LID(1 + off(0)), verbs.LID(2 + off(1)), 0x8003 + verbs.PKey(off(2)), 4 + off(3), 5 + off(4), UnPathMask(mask)}
		n, _ := ParseNotice(u.Notice().Append(nil))
		if n.UnPath() != u || u.Matches(path) != (mask&differing == 0) {
			t.Fatalf("%+v, read as %+v, matches: %v", u, n.UnPath(), u.Matches(path))
		}
	})
}

func TestParseRefuses(t *testing.T) {
	good := Request(mad.MethodGet, 0, PathRecord{}).MAD()
	with := func(i int, b byte) []byte { m := good; m[i] = b; return m[:] }
	for want, payloads := range map[error][][]byte{
		ErrLength:      {nil, good[:dataOffset-1], append(good[:], 0)},
		ErrClass:       {with(1, byte(mad.ClassCM)), with(2, 1)},
		mad.ErrVersion: {with(0, 2)},
	} {
		for _, payload := range payloads {
			if _, err := Parse(payload); !errors.Is(err, want) {
				t.Errorf("%x: got %v, want %v", payload, err, want)
			}
		}
	}
	for attribute, size := range map[mad.Attribute]int{AttrPath: PathLen, AttrMember: MemberLen, AttrInformInfo: InformLen, AttrNotice: NoticeLen} {
		if r, _, err := decode(attribute, make([]byte, size-1)); !errors.Is(err, ErrLength) || len(r.Append(nil)) != size {
			t.Errorf("attribute %#x: a short record gives %v", attribute, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range capture(f) {
		f.Add(c.wire)
	}
	f.Fuzz(func(t *testing.T, payload []byte) {
		m, err := Parse(payload)
		if err != nil {
			return
		}
		r, _, err := decode(m.Attribute, m.Data)
		if r == nil || err != nil {
			return
		}
		m.Data = r.Append(nil)
		wire := m.MAD()
		back, err := Parse(wire[:])
		if again, _, _ := decode(r.Attribute(), back.Data); err != nil || again != r || back.Header != m.Header || back.TID != m.TID {
			t.Errorf("%+v came back as %+v (%v)", r, again, err)
		}
	})
}
