package samad

import "github.com/ipoibd/ipoibd/verbs"

// UnPathMask says which fields of an [UnPath] count. A clear bit is a wildcard.
type UnPathMask uint16

// The components. Other bits are ignored, which can only widen a match.
const (
	UnPathSLID UnPathMask = 1 << iota
	UnPathDLID
	UnPathPKey
	UnPathTrafficClass
	UnPathSL
)

// UnPath is the details of trap 68: the paths that are stale. No standard lays it out,
// so the layout is ipoibd's own, and docs/internals/subnet.md has it.
type UnPath struct {
	SLID, DLID   verbs.LID
	PKey         verbs.PKey
	TrafficClass uint8
	SL           uint8
	Mask         UnPathMask
}

// Notice returns u as a notice, which still lacks its issuer.
func (u UnPath) Notice() Notice {
	n := newNotice(TrapUnPath)
	d := n.Details[:]
	be.PutUint16(d, uint16(u.SLID))
	be.PutUint16(d[2:], uint16(u.DLID))
	be.PutUint16(d[4:], uint16(u.PKey))
	d[6], d[7] = u.TrafficClass, u.SL&0xf
	be.PutUint16(d[8:], uint16(u.Mask))
	return n
}

// UnPath returns the details of trap 68.
func (n Notice) UnPath() UnPath {
	d := n.Details[:]
	return UnPath{
		SLID:         verbs.LID(be.Uint16(d)),
		DLID:         verbs.LID(be.Uint16(d[2:])),
		PKey:         verbs.PKey(be.Uint16(d[4:])),
		TrafficClass: d[6],
		SL:           d[7] & 0xf,
		Mask:         UnPathMask(be.Uint16(d[8:])),
	}
}

// Matches reports whether u names p. Limited and full membership are one partition.
func (u UnPath) Matches(p verbs.Path) bool {
	return (u.Mask&UnPathSLID == 0 || u.SLID == p.SLID) &&
		(u.Mask&UnPathDLID == 0 || u.DLID == p.DLID) &&
		(u.Mask&UnPathPKey == 0 || u.PKey.Full() == p.PKey.Full()) &&
		(u.Mask&UnPathTrafficClass == 0 || u.TrafficClass == p.TrafficClass) &&
		(u.Mask&UnPathSL == 0 || u.SL == p.SL)
}
