//go:build interop

package ibv

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ipoibd/ipoibd/fabric/umad"
	"github.com/ipoibd/ipoibd/verbs"
)

const childVariable = "IBV_TEST_CHILD"

// childJobs need a process of their own, to lose a privilege or a library.
var childJobs = map[string]func() error{
	"open": func() error {
		_, err := Open(Config{Device: "rxe0"})
		return err
	},
	"plan": func() error {
		_, err := openAsNobody(256 << 20)
		return err
	},
	"alloc": func() error {
		d, err := openAsNobody(0)
		for i := 0; i < 2 && err == nil; i++ {
			_, err = d.Alloc(3 << 20)
		}
		return err
	},
	"qkey": func() error {
		d, err := openAsNobody(0)
		if err == nil {
			_, err = d.CreateUD(verbs.UDConfig{PKey: verbs.DefaultPKey, QKey: 0x80010001, SendDepth: 1, RecvDepth: 1})
		}
		return err
	},
	"gsi": func() error {
		d, err := Open(Config{Device: "rxe0"})
		if err != nil {
			return err
		}
		return unavailableGSI(d)
	},
	"gsi-nobody": func() error {
		d, err := openAsNobody(0)
		if err != nil {
			return err
		}
		return unavailableGSI(d)
	},
}

func openAsNobody(memory int) (verbs.Device, error) {
	const limit, nobody = 5 << 20, 65534
	if err := errors.Join(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}), syscall.Setuid(nobody)); err != nil {
		return nil, err
	}
	return Open(Config{Device: "rxe0", Memory: memory})
}

func unavailableGSI(d verbs.Device) error {
	_, err := d.OpenGSI(1, 1)
	if !errors.Is(err, umad.ErrUnavailable) || errors.Is(err, verbs.ErrGSIBusy) {
		return errors.New("not umad.ErrUnavailable")
	}
	return err
}

// child returns the error of a job. If hidden names a library, the job finds it empty.
func child(t *testing.T, job, hidden string) error {
	t.Helper()
	command := fmt.Sprintf("%s=%s %s", childVariable, job, os.Args[0])
	if hidden != "" {
		empty := t.TempDir()
		check(t, os.WriteFile(empty+"/"+hidden, nil, 0o644))
		command = "LD_LIBRARY_PATH=" + empty + " " + command
	}
	return errors.New(run(t, command))
}

func TestNoLibrary(t *testing.T) {
	wantMessage(t, child(t, "open", "libibverbs.so.1"), "cannot load libibverbs", "install libibverbs1")
}

func TestMemlock(t *testing.T) {
	wantMessage(t, child(t, "plan", ""), "285212672 bytes are needed and the limit is 5242880", "ulimit -l 278528", "LimitMEMLOCK")
	wantMessage(t, child(t, "alloc", ""), "registering 3145728 bytes", "6291456 bytes are needed and the limit is 5242880")
}

// The judge is Linux, which takes the same Q_Key from a thread that has CAP_NET_RAW and no other right.
func TestControlledQKey(t *testing.T) {
	wantMessage(t, child(t, "qkey", ""), "Q_Key 0x80010001", "CAP_NET_RAW", "subnet manager")

	qp, err := open(t).ReserveUD(1, 1)
	check(t, err)
	bind := func(capabilities uint32) error {
		result := make(chan error)
		go func() {
			runtime.LockOSThread() // for good, so that the thread ends with its rights
			sets := [2]unix.CapUserData{{Effective: capabilities, Permitted: capabilities}}
			result <- errors.Join(unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]), qp.Bind(verbs.DefaultPKey, 0x80010001))
		}()
		return <-result
	}
	wantMessage(t, bind(1<<unix.CAP_NET_ADMIN), "Q_Key 0x80010001", "CAP_NET_RAW")
	check(t, bind(1<<unix.CAP_NET_RAW))
}

func TestPorts(t *testing.T) {
	ports := Ports()
	if len(ports) != 1 || CheckLibrary() != nil || !IsDevice("rxe0") || IsDevice("eth0") {
		t.Fatalf("got %+v, %v", ports, CheckLibrary())
	}
	p := ports[0]
	if p.Name() != "rxe0:1" || !p.Active() || p.NetDevice != "eth0" || p.Verbs.Err != nil || p.UMAD.Err != nil || !p.KernelCM {
		t.Errorf("got %+v", p)
	}

	stock := strings.Join(strings.Fields(run(t, "ibv_devinfo -v")), " ")
	guid := p.GUID.String()[2:]
	facts := []string{
		fmt.Sprintf("active_mtu: %v ", p.MTU),
		fmt.Sprintf("node_guid: %s:%s:%s:%s ", guid[:4], guid[4:8], guid[8:12], guid[12:]),
	}
	for _, e := range p.GIDs {
		facts = append(facts, fmt.Sprintf("GID[ %d]: %v, RoCE v2", e.Index, e.GID))
	}
	for _, fact := range facts {
		if !strings.Contains(stock, fact) || strings.Count(stock, "GID[") != len(p.GIDs) {
			t.Errorf("ibv_devinfo disagrees with %q, or has other than %d GIDs:\n%s", fact, len(p.GIDs), stock)
		}
	}
}

// change runs a command, and waits for the device to report that it is active, or is not.
func (o *owner) change(command string, active bool) {
	o.t.Helper()
	run(o.t, command)
	o.until(verbs.PortChanged, 1)
	for o.Active() != active {
		o.until(verbs.PortChanged, 1)
	}
}

func TestPortDown(t *testing.T) {
	// As its link goes down, rxe fails every QP. Only a new device has a QP 1 again.
	t.Cleanup(func() { run(t, "rdma link delete rxe0 && rdma link add rxe0 type rxe netdev eth0") })
	o := open(t)
	defer o.change("ip link set eth0 up", true)
	o.change("ip link set eth0 down", false)
	_, err := Open(Config{Device: "rxe0"})
	wantMessage(t, err, "rxe0:1", "DOWN", " up")
}

func TestAddressMoves(t *testing.T) {
	const ours, other = " 198.51.100.1/24 dev eth0", " 203.0.113.1/24 dev eth0"
	watcher := open(t)
	find := func(ip string) (index int) {
		for deadline := time.Now().Add(patience); time.Now().Before(deadline); watcher.turn(time.Now().Add(time.Second / 10)) {
			if index, err := watcher.sysfs.findGID(GIDEntry{GID: gid(ip), RoCEv2: true, NetDevice: "eth0"}); err == nil {
				return int(index)
			}
		}
		t.Fatalf("%s is not in the GID table", ip)
		return 0
	}
	run(t, "ip addr add"+ours)
	first := find("198.51.100.1")
	d, err := Open(Config{GIDIndex: &first})
	check(t, err)
	defer func() { check(t, d.Close()) }()
	o := &owner{device: d.(*device), t: t}

	o.change("ip addr del"+ours, false)
	run(t, "ip addr add"+other)
	find("203.0.113.1")
	o.change("ip addr add"+ours, true)
	defer run(t, "ip addr del"+ours+"; ip addr del"+other)
	if find("198.51.100.1") == first {
		t.Fatal("the address came back at its old index")
	}

	srq := o.srq(1)
	qp, err := o.loopback(srq, 1)
	check(t, err)
	check(t, srq.PostRecv(0, verbs.Buffer{}))
	check(t, qp.PostSend(0, verbs.Buffer{}))
	if got := o.until(verbs.Sent, 1); slices.ContainsFunc(got, func(c verbs.Completion) bool { return c.Status != verbs.Success }) {
		t.Errorf("got %+v", got)
	}
}
