package rig

import (
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

// The test binary has two more roles, which its first argument chooses. As the
// agent it runs commands in a guest. As a proxy it stands on the host for one of
// those commands, with the same output and exit status, and passes signals on.
const (
	agentRole = "rig-agent"
	proxyRole = "rig-proxy"
	agentPort = "7000"
)

// Kill is the signal that a proxy passes on as SIGKILL.
const Kill = syscall.SIGHUP

// A proxy sends the command and then signals. The agent answers with news.
type news struct {
	Output []byte
	Ended  bool
	Status int
}

func playRole() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == agentRole:
		err = agent()
	case len(args) == 3 && args[0] == proxyRole:
		err = proxy(args[1], args[2])
	default:
		return
	}
	fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[1], err)
	os.Exit(125)
}

func agent() error {
	if os.Getenv("RXE_VM_SHARE") == "" && os.Getenv("IB_VM_SHARE") == "" {
		return errors.New("this is not a guest")
	}
	listener, err := net.Listen("tcp4", ":"+agentPort)
	if err != nil {
		return err
	}
	fmt.Println("ready")
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go serve(conn)
	}
}

type newsWriter struct{ *gob.Encoder }

func (w newsWriter) Write(b []byte) (int, error) { return len(b), w.Encode(news{Output: b}) }

func serve(conn net.Conn) {
	defer func() { _ = conn.Close() }()
	in, out := gob.NewDecoder(conn), newsWriter{gob.NewEncoder(conn)}
	var command string
	if in.Decode(&command) != nil {
		return
	}
	cmd := exec.Command("sh", "-c", command)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = out, out, &syscall.SysProcAttr{Setpgid: true}
	if err := cmd.Start(); err != nil {
		_, _ = fmt.Fprintln(out, err)
		return
	}
	go func() {
		var sig syscall.Signal
		for in.Decode(&sig) == nil {
			_ = syscall.Kill(-cmd.Process.Pid, sig)
		}
		_ = cmd.Process.Kill() // the proxy is gone
	}()
	_ = cmd.Wait()
	_ = out.Encode(news{Ended: true, Status: cmd.ProcessState.ExitCode()})
}

// proxy returns only if it loses the agent.
func proxy(guest, command string) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, Kill)
	conn, err := net.DialTimeout("tcp4", net.JoinHostPort(guest, agentPort), Patience)
	if err != nil {
		return err
	}
	in, out := gob.NewDecoder(conn), gob.NewEncoder(conn)
	if err := out.Encode(command); err != nil {
		return err
	}
	go func() {
		for sig := range signals {
			if sig == Kill {
				sig = syscall.SIGKILL
			}
			_ = out.Encode(sig)
		}
	}()
	for {
		var n news
		if err := in.Decode(&n); err != nil {
			return err
		}
		_, _ = os.Stdout.Write(n.Output)
		if n.Ended {
			os.Exit(n.Status)
		}
	}
}
