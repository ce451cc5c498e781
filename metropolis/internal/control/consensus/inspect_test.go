package consensus

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdmain"
	"go.etcd.io/etcd/server/v3/storage/datadir"
	"go.uber.org/zap"
)

// TestMain makes the test's binary the programs that the node's is.
func TestMain(m *testing.M) {
	switch os.Args[0] {
	case "etcd":
		etcdmain.Main(os.Args)
	case Inspector:
		os.Exit(Inspect(os.Args[1:]))
	default:
		m.Run()
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// crashEtcd runs etcd on dir, and kills it amid writes once it has taken so many.
func crashEtcd(t *testing.T, dir string, writes int) {
	t.Helper()
	sockets, err := os.MkdirTemp("", "etcd") // The path of t.TempDir can be too long for a socket.
	check(t, err)
	defer os.RemoveAll(sockets)
	endpoint := "unix://" + sockets + "/client.sock"
	etcd := &exec.Cmd{Path: "/proc/self/exe", Dir: sockets, SysProcAttr: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}, Args: []string{
		"etcd", "--data-dir=" + dir, "--listen-client-urls=" + endpoint, "--advertise-client-urls=" + endpoint,
		"--listen-peer-urls=unix://peer:0", "--snapshot-count=40", "--backend-batch-limit=5", "--heartbeat-interval=10", "--election-timeout=100",
	}}
	check(t, etcd.Start())
	defer func() { _, _ = etcd.Process.Kill(), etcd.Wait() }()
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop()})
	check(t, err)
	defer client.Close()

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for i := 0; ; i++ {
		if i == writes {
			go func() { _ = etcd.Process.Kill(); cancel() }()
		}
		_, err := client.Put(ctx, fmt.Sprint("key-", i), strings.Repeat("value ", 200))
		if err != nil && i >= writes {
			return
		}
		check(t, err)
	}
}

// A false alarm would keep a cluster's only member from starting.
func TestACrashIsNoDamage(t *testing.T) {
	t.Parallel()
	dir, random := t.TempDir(), rand.New(rand.NewPCG(1, 2))
	for range 6 {
		crashEtcd(t, dir, 1+random.IntN(60))
		if why := findDamage(t.Context(), dir); why != "" {
			t.Fatal(why)
		}
	}
}

func TestTheLogPositionIsReadWithNoEtcd(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	if position := readLogPosition(t.Context(), dir); position != nil {
		t.Fatalf("with no data, got %v", position)
	}
	crashEtcd(t, dir, 10)
	early := readLogPosition(t.Context(), dir)
	crashEtcd(t, dir, 30)
	// Each start is an election.
	if late := readLogPosition(t.Context(), dir); early.GetIndex() < 10 || late.GetIndex() < early.GetIndex()+30 || late.GetTerm() <= early.GetTerm() {
		t.Errorf("after 10 writes the log ended at %v, and after a restart and 30 more at %v", early, late)
	}
}

func TestFindDamage(t *testing.T) {
	t.Parallel()
	sound := t.TempDir()
	crashEtcd(t, sound, 10)
	early, err := os.ReadFile(datadir.ToBackendFileName(sound))
	check(t, err)
	crashEtcd(t, sound, 110)
	logs, err := filepath.Glob(datadir.ToWALDir(sound) + "/*.wal")
	check(t, err)
	database, log := datadir.ToBackendFileName(sound), logs[0]
	// etcd allocates the log ahead. Without that, the copies are small.
	written, err := os.ReadFile(log)
	check(t, err)
	check(t, os.Truncate(log, int64(len(bytes.TrimRight(written, "\x00"))+8192)))

	noise := func(data []byte) []byte {
		_, _ = rand.NewChaCha8([32]byte{}).Read(data)
		return data
	}
	for name, c := range map[string]struct {
		file   string
		damage func([]byte) []byte
		want   string // empty if it is none
	}{
		"an empty database":         {database, func([]byte) []byte { return nil }, "it is gone"},
		"a database of noise":       {database, noise, "invalid database"},
		"a truncated database":      {database, func(d []byte) []byte { return d[:4*os.Getpagesize()] }, "reading it fails"},
		"noise behind sound header": {database, func(d []byte) []byte { noise(d[2*os.Getpagesize():]); return d }, "reading it fails"},
		"an old database":           {database, func([]byte) []byte { return early }, "the database ends at"},
		"a record that is none":     {database, func(d []byte) []byte { return bytes.ReplaceAll(d, []byte("\x05key-7"), []byte("\x7fkey-7")) }, "the database"},
		"an empty log":              {log, func([]byte) []byte { return nil }, "the log"},
		"a flipped bit in the log":  {log, func(d []byte) []byte { d[bytes.Index(d, []byte("value"))] ^= 1; return d }, "crc mismatch"},
		"a hole in the log":         {log, func(d []byte) []byte { clear(d[len(d)/2:][:8192]); return d }, "the log"},
		"half a log":                {log, func(d []byte) []byte { return d[:len(d)/2] }, "the log ends at"},
		"a torn last record": {log, func(d []byte) []byte {
			end := (len(bytes.TrimRight(d, "\x00")) + 7) &^ 7
			copy(d[end:], "\x00\x10\x00\x00\x00\x00\x00\x00the first of 4096 bytes")
			return d
		}, ""},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for _, file := range []string{database, log} {
				data, err := os.ReadFile(file)
				check(t, err)
				if file == c.file {
					data = c.damage(data)
				}
				copied := strings.Replace(file, sound, dir, 1)
				check(t, os.MkdirAll(filepath.Dir(copied), 0o700))
				check(t, os.WriteFile(copied, data, 0o600))
			}
			if why := findDamage(t.Context(), dir); !strings.Contains(why, c.want) || c.want == "" && why != "" {
				t.Errorf("got %q, want %q", why, c.want)
			}
		})
	}
}

func TestOnlyCorruptDataIsSetAside(t *testing.T) {
	root := t.TempDir()
	aside := filepath.Join(root, "aside")
	for _, c := range []struct {
		member    string
		corrupt   bool
		wantAside string
	}{{"a", true, "a"}, {"b", false, "a"}, {"c", true, "c"}} {
		dir := filepath.Join(root, c.member)
		check(t, os.Mkdir(dir, 0o700))
		check(t, os.WriteFile(filepath.Join(dir, "data"), []byte(c.member), 0o600))
		if c.corrupt {
			check(t, os.WriteFile(filepath.Join(dir, corruptMark), nil, 0o600))
		}
		check(t, discard(t.Context(), dir, aside))
		kept, _ := os.ReadFile(filepath.Join(aside, "data"))
		if _, err := os.Stat(dir); err == nil || string(kept) != c.wantAside {
			t.Errorf("after %s, %q is aside, and looking for its data gives %v", c.member, kept, err)
		}
	}
}
