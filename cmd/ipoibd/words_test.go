package main

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"
)

func TestUsualWords(t *testing.T) {
	for typed, want := range map[string]string{
		"": "--help", "help": "--help", "Help run": "run --help", "run help": "run --help", "-?": "--help", "run -help": "run --help", "bench rnr help": "bench rnr --help",
		"version": "--version", "-V": "--version", "-v": "--version", "-version": "--version", "run version": "--version",
		"run -device eth0 -mtu=9000 -dmlx5_0": "run --device eth0 --mtu=9000 -dmlx5_0",
		"run --device help":                   "run --device help", "bench compare -- -v": "bench compare -- -v",
	} {
		if got := strings.Join(usualWords(newParser(&commands{}).Model, strings.Fields(typed)), " "); got != want {
			t.Errorf("%q became %q, want %q", typed, got, want)
		}
	}
}

func parseLine(line string) (*commands, error) {
	c := &commands{}
	_, err := newParser(c).Parse(strings.Fields(line))
	return c, err
}

func TestAStrayWordIsNoName(t *testing.T) {
	for flags, want := range map[string]string{
		"--keep true": "is a switch", "--no-tcp-offload off": "is a switch", "--keep 1": "is a switch",
		"--peer node1 node2": "HOST,HOST", "node2": "HOST,HOST", "ibcm1": "<nil>", "--addr 10.0.0.1/24 10.0.1.1/24": "between commas", "--allow 10.0.0.1 10.0.0.2": "between commas",
		"--srq-memory 64 MiB": "size", "--srq-memory 67108864 B": "one value", "--rnr-timer 10 ms": "one value", "--mode connected mode": "one value",
		"--keep ibcm1": "<nil>", "--mtu 9000 ibcm0.8001": "<nil>", "--keep=yes": "<nil>",
	} {
		if _, err := parseLine("run --device eth0 " + flags); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", flags, err, want)
		}
	}
	if c, err := parseLine("run storage --keep --device eth0"); err != nil || c.Run.Name != "storage" {
		t.Errorf("got %q, %v", c.Run.Name, err)
	}
}

func TestPerftestsLetters(t *testing.T) {
	short := runConfig(t, strings.Fields("-d mlx5_0 -i 2 -x 3 -m 2048 -u 14 -r 512 -q 4")...)
	long := runConfig(t, strings.Fields("--device mlx5_0:2 --gid-index 3 --path-mtu 2048 --ack-timeout 14 --srq-size 512 --queues 4")...)
	if !reflect.DeepEqual(short, long) {
		t.Errorf("got %+v, want %+v", short, long)
	}
	for line, got := range map[string]func(*commands) bool{
		"path fe80::1 -d mlx5_0 -i 2": func(c *commands) bool { return c.Path.Device == "mlx5_0:2" },
		"doctor -d mlx5_0 -i 2":       func(c *commands) bool { return c.Doctor.Device == "mlx5_0:2" },
		"pathd --ib-dev=mlx5_0 -i2":   func(c *commands) bool { return c.Pathd.Device == "mlx5_0:2" },
		"demo -D 10 -m 1024":          func(c *commands) bool { return time.Duration(c.Demo.Duration) == 10*time.Second },
	} {
		if c, err := parseLine(line); err != nil || !got(c) {
			t.Errorf("%s is misread: %v", line, err)
		}
	}
	for _, line := range []string{"run -d mlx5_0:1 -i 2", "run -d mlx5_0 -i 0", "run --config f -i 1", "pathd -i 1"} {
		if _, err := parseLine(line); !strings.Contains(fmt.Sprint(err), "--ib-port") {
			t.Errorf("%s: got %v", line, err)
		}
	}
}
