//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// testRoot is a node's root in which each compiled program is a line of text.
func testRoot(t *testing.T) tree {
	t.Helper()
	programs := t.TempDir()
	for _, program := range strings.Fields("metropolis containerd-shim-runc-v2 runc host-local portmap ptp pause") {
		check(t, os.WriteFile(filepath.Join(programs, program), []byte(program), 0o600))
	}
	root, err := nodeRoot(programs, []byte(`{"version": "v1"}`))
	check(t, err)
	return root
}

func written(t *testing.T, files tree) string {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "root fs")
	check(t, files.writeTo(dir))
	return dir
}

// inside prepares a command that is PID 1 of fresh namespaces, with dir as its root.
func inside(t *testing.T, dir string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.Dir, cmd.Env = "/", []string{"PATH=/usr/bin"}
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Chroot:     dir,
		Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWNET,
	}
	return cmd
}

func TestHostProgramsRunWithTheirLibraries(t *testing.T) {
	dir := written(t, testRoot(t))
	for _, args := range [][]string{
		{"/usr/bin/mount", "--version"},
		{"/usr/bin/umount", "--version"},
		{"/usr/bin/nft", "add table ip t; add chain ip t c; add rule ip t c meta l4proto sctp th dport http accept"},
	} {
		if out, err := inside(t, dir, args...).CombinedOutput(); err != nil {
			t.Errorf("%s: %v: %s", args[0], err, out)
		}
	}
}

func TestMissingProgramNamesItsPackage(t *testing.T) {
	err := tree{}.hostProgram("absent-tools", filepath.Join(t.TempDir(), "absent"))
	if err == nil || !strings.Contains(err.Error(), "install the package absent-tools") {
		t.Errorf("got %v", err)
	}
}

func TestImagesAreValidAndRepeatable(t *testing.T) {
	root := testRoot(t)
	if !reflect.DeepEqual(root, testRoot(t)) {
		t.Error("two builds differ")
	}
	dir := written(t, root)
	for _, imageName := range []string{"pause", "demo"} {
		tag, err := name.NewTag("metropolis.local/" + imageName + ":1")
		check(t, err)
		image, err := tarball.ImageFromPath(filepath.Join(dir, "usr/share/metropolis/images", imageName+".tar"), &tag)
		check(t, err)
		check(t, validate.Image(image))
	}
}

func TestDemoStopsOnSIGTERM(t *testing.T) {
	files, err := demoRoot()
	check(t, err)
	files.text("dev/null", "") // The shell opens it for a job in the background.
	cmd := inside(t, written(t, files), "/usr/bin/demo")
	stdout, err := cmd.StdoutPipe()
	check(t, err)
	check(t, cmd.Start())
	if line, err := bufio.NewReader(stdout).ReadString('\n'); !strings.Contains(line, "port 8080") {
		t.Errorf("the first line is %q, %v", line, err)
	}
	check(t, cmd.Process.Signal(syscall.SIGTERM))
	check(t, cmd.Wait())
}

func TestRebuildTouchesOnlyWhatChanged(t *testing.T) {
	before := tree{}
	before.text("a/same", "1")
	before.text("a/changed", "1")
	before.text("gone/file", "1")
	before.text("retyped/file", "1")
	dir := written(t, before)
	same, err := os.Stat(filepath.Join(dir, "a/same"))
	check(t, err)
	open, err := os.Open(filepath.Join(dir, "a/changed"))
	check(t, err)
	defer open.Close()

	after := tree{}
	after.text("a/same", "1")
	after.text("a/changed", "2")
	after.link("retyped", "a")
	check(t, after.writeTo(dir))

	if now, err := os.Stat(filepath.Join(dir, "a/same")); err != nil || !os.SameFile(same, now) {
		t.Errorf("an unchanged file was replaced: %v", err)
	}
	if data, err := io.ReadAll(open); string(data) != "1" {
		t.Errorf("a file that was open now reads %q, %v", data, err)
	}
	if data, err := os.ReadFile(filepath.Join(dir, "retyped/changed")); string(data) != "2" {
		t.Errorf("the changed file reads %q, %v", data, err)
	}
	if _, err := os.Lstat(filepath.Join(dir, "gone")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a dropped directory remains: %v", err)
	}
}

func TestRefusesADirectoryOfOtherFiles(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "notes"), nil, 0o600))
	if err := newRoot().writeTo(dir); err == nil || !strings.Contains(err.Error(), "holds other files") {
		t.Errorf("got %v", err)
	}
}
