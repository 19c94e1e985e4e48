package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

// rerun marks the process that RerunInUserNamespace started.
const rerun = "IPOIBD_IN_USER_NAMESPACE"

// Privileged reports whether this process can make hosts, or is as near to that as it will get.
func Privileged() bool {
	const needed = 1<<unix.CAP_SYS_ADMIN | 1<<unix.CAP_NET_ADMIN
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&needed == needed || os.Getenv(rerun) != ""
}

// RerunInUserNamespace runs this same command as root of a new user namespace. If that
// fails, and so has said why, the error is an [exec.ExitError].
func RerunInUserNamespace(ctx context.Context) error {
	// The child's death signal comes when the thread that started it ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	cmd := exec.CommandContext(ctx, "/proc/self/exe", os.Args[1:]...)
	cmd.Args[0], cmd.Env = os.Args[0], append(os.Environ(), rerun+"=1")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		Pdeathsig:   syscall.SIGKILL,
		// In our group it would get Ctrl-C from the terminal as well, and a second signal kills.
		Setpgid: true,
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("this command makes network namespaces, and user namespaces are not allowed here (%w): run it with sudo", errors.Unwrap(err))
	}
	if err := cmd.Wait(); !errors.Is(err, ctx.Err()) {
		return err
	}
	return nil
}
