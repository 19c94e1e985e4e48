//go:build fabric

package pathquery_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/ipoibd/ipoibd/test/ibsim"
	"github.com/ipoibd/ipoibd/test/lab"
)

const host3 = "fe80::2:c903:0:31"

func TestPathd(t *testing.T) {
	const key = "fedcba9876543210"
	s := ibsim.Start(t)
	keyFile, logFile := filepath.Join(t.TempDir(), "key"), filepath.Join(t.TempDir(), "log")
	lab.Check(t, os.WriteFile(keyFile, []byte(key+"\n"), 0o600))
	log, err := os.Create(logFile)
	lab.Check(t, err)
	defer func() { _ = log.Close() }()
	logs := func(text string) {
		t.Helper()
		lab.Eventually(t, 20*time.Second, func() error {
			if all, _ := os.ReadFile(logFile); !bytes.Contains(all, []byte(text)) || bytes.Contains(all, []byte(key)) {
				return fmt.Errorf("want %q, and no key, in:\n%s", text, all)
			}
			return nil
		})
	}

	server := s.Command("host3", lab.Binary, "pathd", "--key-file", keyFile)
	server.Args = slices.Insert(server.Args, slices.Index(server.Args, "--"), "--listen")
	server.Stderr = log
	lab.Check(t, server.Start())
	t.Cleanup(func() { _ = server.Process.Kill() })
	logs("gid=" + host3)
	logs("msg=watching")

	agrees := func(gid, pkey, by string) {
		t.Helper()
		lab.Eventually(t, 20*time.Second, func() error {
			var got map[string]any
			out, err := s.Command("host1", lab.Binary, "path", gid, "--pkey", pkey, "--pathd", host3, "--json").Output()
			lab.Check(t, err)
			lab.Check(t, json.Unmarshal(out, &got))
			want := saquery(t, s, gid, pkey)
			want["answered_by"] = by
			for name := range want {
				if fmt.Sprint(got[name]) != fmt.Sprint(want[name]) {
					return fmt.Errorf("%s: %s is %v, want %v", gid, name, got[name], want[name])
				}
			}
			return nil
		})
	}
	agrees(host2, "0xffff", "pathd")
	agrees(host2, "0x8001", "pathd")
	agrees("fe80::2:c903:0:4001", "0xffff", "pathd")
	agrees("fec0:0:0:2::77", "0xffff", "sa")

	s.Console(`Unlink "host2"`)
	logs(`msg="subnet changed"`)
	s.Console(`ReLink "host2"`)
	s.StopSM()
	logs("does not answer")
	s.MoveLID([16]byte{8: 0, 2, 0xc9, 3, 15: 0x21}, 77)
	agrees(host2, "0xffff", "pathd")

	lab.Check(t, server.Process.Signal(syscall.SIGTERM))
	// libumad2sim crashes a process that gets a MAD after closing its port, as the answer to the last unsubscribe can come.
	if err := server.Wait(); server.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGSEGV {
		lab.Check(t, err)
	}
	logs("msg=stopped")
	if out := s.Run("host1", lab.Binary, "path", host2, "--pathd", host3); !strings.Contains(out, "pathd does not answer") || !strings.Contains(out, "subnet administrator") {
		t.Errorf("without pathd: %s", out)
	}
	all, _ := os.ReadFile(logFile)
	t.Logf("%s", all)
}

func TestPathdSaysWhatIsWrong(t *testing.T) {
	s := ibsim.Start(t)
	open := filepath.Join(t.TempDir(), "key")
	lab.Check(t, os.WriteFile(open, []byte("1"), 0o600))
	lab.Check(t, os.Chmod(open, 0o644))
	for want, args := range map[string][]string{
		"chmod o-rw":            {"--key-file", open},
		"no such file":          {"--key-file="},
		`no RDMA port "absent"`: {"--device", "absent"},
	} {
		cmd := s.Command("host3", lab.Binary, append([]string{"pathd"}, args...)...)
		if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || !strings.Contains(string(out), want) {
			t.Errorf("%v: %v: %s", args, cmd.ProcessState, out)
		}
	}
}
