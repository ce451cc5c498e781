package logind

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/kubelet/nodeshutdown/systemd"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect does what a kubelet does at its start, with the kubelet's own client.
func connect(t *testing.T) (bus *Bus, signals <-chan bool, release func() error) {
	socket := filepath.Join(t.TempDir(), "bus")
	l, err := Listen(socket)
	must(t, err)
	bus = new(Bus)
	served := make(chan error)
	go func() { served <- bus.Serve(t.Context(), l) }()
	t.Cleanup(func() {
		if err := <-served; !errors.Is(err, context.Canceled) {
			t.Errorf("Serve returned %v", err)
		}
	})
	must(t, bus.Shutdown(t.Context())) // Nobody holds it up yet.

	name, value, _ := strings.Cut(Env(socket), "=")
	t.Setenv(name, value)
	kubelet, err := systemd.NewDBusCon()
	must(t, err)
	if delay, err := kubelet.CurrentInhibitDelay(); err != nil || delay != maxDelay {
		t.Fatalf("the delay is %v: %v", delay, err)
	}
	if kubelet.ReloadLogindConf() == nil {
		t.Error("a call that does nothing succeeds")
	}
	lock, err := kubelet.InhibitShutdown()
	must(t, err)
	signals, err = kubelet.MonitorShutdown(klog.Background())
	must(t, err)
	return bus, signals, func() error { return kubelet.ReleaseInhibitLock(lock) }
}

func TestShutdownEndsOnceTheKubeletLetsGo(t *testing.T) {
	bus, signals, release := connect(t)
	done := make(chan error)
	go func() { done <- bus.Shutdown(t.Context()) }()
	if !<-signals {
		t.Fatal("the kubelet hears that a shutdown is called off")
	}
	must(t, release())
	must(t, <-done)
}

func TestShutdownWaitsUntilThen(t *testing.T) {
	bus, signals, release := connect(t)
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-signals
		cancel()
	}()
	if err := bus.Shutdown(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("Shutdown returned %v while the lock was held", err)
	}
	must(t, release())
}
