package control

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A socket is believed if a badge names it, or for the user that SO_PEERCRED gives:
// root, the asker, or the owner of a TAP, who speaks for that TAP alone.
//
// A badge is a NETLINK_USERSOCK socket that has joined multicast groups. The kernel
// allows that only with CAP_NET_ADMIN over this network namespace, which a user
// namespace of one's own does not give. It shows the groups and the port to everyone,
// and forgets them with the process. No pid is involved, so pid reuse, hidepid and pid
// namespaces change nothing.

// badgeGroups is the mask of groups that makes a badge: "ipbd".
const badgeGroups = 0x69706264

// daemonID is the port of a daemon's badge, which is never 0.
type daemonID uint32

func (id daemonID) socket() string { return fmt.Sprintf("%s%08x", prefix, uint32(id)) }

func newBadge(id daemonID) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_USERSOCK)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0) // anyone may send to it, and nobody reads
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Pid: uint32(id), Groups: badgeGroups}); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("bind", err)
	}
	return os.NewFile(uintptr(fd), "badge"), nil
}

var badgeLine = regexp.MustCompile(fmt.Sprintf(`(?m)^\S+ +%d +(\d+) +%08x `, unix.NETLINK_USERSOCK, badgeGroups))

// badged returns the names of the sockets that have a badge.
func badged() (map[string]bool, error) {
	table, err := os.ReadFile("/proc/thread-self/net/netlink")
	names := map[string]bool{}
	for _, match := range badgeLine.FindAllSubmatch(table, -1) {
		port, _ := strconv.ParseUint(string(match[1]), 10, 32)
		names[daemonID(port).socket()] = true
	}
	return names, err
}

// tapsByOwner returns the names of the TAPs that each user may open without privilege.
func tapsByOwner() map[uint32][]string {
	taps := map[uint32][]string{}
	links, _ := netlink.LinkList() // with less evidence, fewer are believed
	for _, link := range links {
		if tap, ok := link.(*netlink.Tuntap); ok && tap.Mode == netlink.TUNTAP_MODE_TAP && distinct(tap.Owner) {
			taps[tap.Owner] = append(taps[tap.Owner], tap.Name)
		}
	}
	return taps
}

func peerUser(conn syscall.Conn) (uint32, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	failure := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err = errors.Join(failure, err); err != nil {
		return 0, err
	}
	return peer.Uid, nil
}

func rootOrSelf(user uint32) bool { return user == 0 || int(user) == os.Geteuid() && distinct(user) }

// distinct reports whether an ID stands for one user. In a user namespace, all that it does not map are nobody.
func distinct(user uint32) bool {
	const nobody = 65534
	if user != nobody {
		return true
	}
	ranges, _ := os.ReadFile("/proc/self/uid_map")
	return bytes.HasSuffix(ranges, []byte(" 4294967295\n"))
}
