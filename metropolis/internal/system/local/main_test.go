package local

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"

	"metropolis.local/metropolis/internal/config"
	"metropolis.local/metropolis/internal/sandbox"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/machine"
	"metropolis.local/metropolis/internal/system/pid1"
	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// TestMain makes the test binary a multi-call one, as the real node is. The
// tests themselves run in network and mount namespaces of their own.
func TestMain(m *testing.M) {
	switch os.Args[0] {
	case "metropolis":
		os.Exit(pid1.Init())
	case "metropolis-node":
		if err := standIn(); err != nil {
			os.Exit(pid1.FailBoot(err))
		}
	case "pod":
		terminated := make(chan os.Signal, 1)
		signal.Notify(terminated, syscall.SIGTERM)
		fmt.Println("pod started")
		<-terminated
		names, _ := filepath.Glob("/proc/*/cmdline") // the pattern is well-formed
		for _, name := range names {
			if cmdline, _ := os.ReadFile(name); strings.HasPrefix(string(cmdline), "metropolis-node") {
				fmt.Println("pod stopped before the node process")
				return
			}
		}
		fmt.Println("pod stopped last")
	case "launcher":
		exitOn(launchForever(Host{Dir: os.Args[1], RootFS: os.Args[2]}))
	default:
		sandbox.Enter(sandbox.Network | sandbox.Mounts)
		exitOn(netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}))
		exitOn(os.WriteFile(forwardingSysctl, []byte("0"), 0))
		goleak.VerifyTestMain(m)
	}
}

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func self(name string, args ...string) *exec.Cmd {
	return &exec.Cmd{Path: "/proc/self/exe", Args: append([]string{name}, args...), Stdout: os.Stdout, Stderr: os.Stderr}
}

// standIn is a node process that runs the machine and obeys HTTP requests. Its
// ticket says how it misbehaves.
func standIn() error {
	m := &machine.Machine{Parameters: &storedv1.Parameters{}}
	if err := pid1.RequireInit(); err != nil {
		return err
	}
	if err := storage.Load(storage.ParametersFile, m.Parameters); err != nil {
		return err
	}
	switch m.Parameters.GetTicket() {
	case "fail":
		return errors.New("the ticket\nis bad")
	case "panic":
		panic("out of cheese")
	}
	listener, err := net.Listen("tcp", ":80")
	if err != nil {
		return err
	}
	go func() { exitOn(http.Serve(listener, standInAPI(m))) }()

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	defer fmt.Println("node stopped")
	logs := logtree.New()
	return supervisor.New(logs).Run(ctx, func(ctx context.Context) error {
		supervisor.Start(ctx, "console", machine.Console(logs))
		supervisor.Start(ctx, "machine", m.Run)
		return supervisor.Wait(ctx)
	})
}

func standInAPI(m *machine.Machine) http.Handler {
	mux := http.NewServeMux()
	handle := func(verb string, f func(ctx context.Context, arg string) (any, error)) {
		mux.HandleFunc("/"+verb, func(w http.ResponseWriter, r *http.Request) {
			result, err := f(r.Context(), r.FormValue("arg"))
			if err != nil {
				result = fmt.Sprint("error: ", err)
			}
			_, _ = fmt.Fprint(w, result)
		})
	}
	handle("address", func(ctx context.Context, _ string) (any, error) { return m.Address.Await(ctx, nil) })
	handle("pid", func(context.Context, string) (any, error) { return os.Getpid(), nil })
	handle("crash", func(context.Context, string) (any, error) { return nil, syscall.Kill(os.Getpid(), syscall.SIGKILL) })
	handle("pod", func(context.Context, string) (any, error) {
		// Like a real pod, it does not hold the node process's output open.
		console, err := os.OpenFile("/proc/1/fd/1", os.O_WRONLY|os.O_APPEND, 0)
		if err != nil {
			return nil, err
		}
		defer console.Close()
		pod := self("pod")
		pod.Stdout, pod.Stderr = console, console
		return "ok", pod.Start()
	})
	handle("write", func(_ context.Context, path string) (any, error) { return "ok", os.WriteFile(path, []byte("7"), 0o644) })
	handle("read", func(_ context.Context, path string) (any, error) {
		data, err := os.ReadFile(path)
		return string(data), err
	})
	handle("dial", func(_ context.Context, address string) (any, error) {
		conn, err := net.DialTimeout("tcp", address, silence)
		if err != nil {
			return nil, err
		}
		return "ok", conn.Close()
	})
	return mux
}

// launchForever makes a cluster and keeps restarting its nodes, to be killed.
func launchForever(h Host) error {
	c, err := h.Create("doomed", config.Default(), true)
	fmt.Println("recorded")
	for err == nil {
		var n Node
		n, err = c.AddNode()
		err = errors.Join(err, c.Provision(n.Name(), &storedv1.Parameters{}), c.Start(n.Name()), c.Kill("node-1"), c.Start("node-1"))
	}
	return err
}

// newHost returns a host whose root file system holds the test binary.
func newHost(t *testing.T) Host {
	t.Helper()
	h := Host{Dir: t.TempDir(), RootFS: t.TempDir()}
	for _, dir := range []string{"usr/bin", "etc/cni", "etc/kubernetes", "opt", "proc", "sys", "dev", "run", "tmp", "state", "var"} {
		must(t, os.MkdirAll(filepath.Join(h.RootFS, dir), 0o755))
	}
	for _, name := range []string{"hosts", "resolv.conf", "machine-id"} {
		must(t, os.Symlink(filepath.Join(storage.RunDir, name), filepath.Join(h.RootFS, "etc", name)))
	}
	must(t, copyFile("/proc/self/exe", filepath.Join(h.RootFS, pid1.Executable), 0o755))
	t.Cleanup(func() { destroyAll(t, h) })
	return h
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
