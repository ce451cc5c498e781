package cli

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"metropolis.local/metropolis/cli/internal/contexts"
)

func TestLocalRefusesBeforeAnyChange(t *testing.T) {
	dir := t.TempDir()
	t.Setenv(localDirVariable, filepath.Join(dir, "clusters"))
	t.Setenv(contexts.HomeVariable, filepath.Join(dir, "home"))
	for command, want := range map[string]string{
		"up --nodes 0":                    "from 1 to 100 nodes",
		"up --nodes 2 --controllers 3":    "--controllers",
		"up --driver docker":              "unknown driver",
		"up --name ../etc":                "cannot name a local cluster",
		"up --offline --config absent":    "absent",
		"up --offline":                    "root file system is missing",
		"kill":                            "an argument is missing",
		"kill node-1":                     "no such local cluster",
		"list --name absent":              "no such local cluster",
		"start node-1 --address here":     "not an IP address",
		"start a b --address 192.0.2.200": "unexpected argument",
	} {
		var output strings.Builder
		status := run(t.Context(), strings.Fields("local "+command), strings.NewReader(""), &output, &output)
		if status == 0 || !strings.Contains(output.String(), want) {
			t.Errorf("local %s: status %d and %q, want a failure with %q", command, status, output.String(), want)
		}
	}
	if made, err := os.ReadDir(dir); err != nil || len(made) > 0 {
		t.Errorf("made %v (%v)", made, err)
	}
}

func TestCallerOwnsContexts(t *testing.T) {
	nobody := &caller{uid: 65534, gid: 65534}
	store := contexts.Store{Dir: t.TempDir()}
	for _, dir := range []string{filepath.Dir(store.Dir), store.Dir} {
		if err := os.Chmod(dir, 0o777); err != nil {
			t.Fatal(err)
		}
	}
	if err := nobody.do(func() error { return os.MkdirAll(store.Path("a", ""), 0o700) }); err != nil {
		t.Fatal(err)
	}
	if err := store.Remember("a", contexts.Memory{}); err != nil {
		t.Fatal(err)
	}
	if err := nobody.own(store); err != nil || os.Geteuid() != 0 {
		t.Fatalf("the user is %d, and the error %v", os.Geteuid(), err)
	}
	info, err := os.Stat(store.Path("a", "cluster.json"))
	if err != nil || info.Sys().(*syscall.Stat_t).Uid != 65534 {
		t.Errorf("the context's file is not the caller's (%v)", err)
	}
}
