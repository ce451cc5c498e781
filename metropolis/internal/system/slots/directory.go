package slots

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/metropolis/internal/system/bundle"
	"metropolis.local/metropolis/internal/version"
	pb "metropolis.local/proto/metropolis/v1"
)

// Directory is the slots of a node in namespaces. Such a node has no kernel of its own, so of a
// bundle it runs only /usr, which is where all programs are. Until A is written, it stands for the
// root that the node was launched with.
type Directory string

func (d Directory) open() (*os.Root, error) { return os.OpenRoot(string(d)) }

// Usr returns a slot's /usr, or "" if that is the launcher's.
func (d Directory) Usr(slot Slot) string {
	usr := filepath.Join(d.root(slot), "usr")
	if _, err := os.Stat(usr); slot == A && errors.Is(err, fs.ErrNotExist) {
		return ""
	}
	return usr
}

func (d Directory) root(slot Slot) string { return filepath.Join(string(d), slot.file("root")) }

func (d Directory) writeRoot(slot Slot, b *bundle.Bundle) error {
	root := d.root(slot)
	if err := cmp.Or(storage.RemoveTree(root), os.MkdirAll(filepath.Dir(root), 0o755)); err != nil {
		return err
	}
	_, offset, _ := b.Part(bundle.Root).Outer()
	unpack := exec.Command("unsquashfs", "-quiet", "-no-progress", "-offset", fmt.Sprint(offset), "-dest", root, b.File.Name(), "usr")
	if out, err := unpack.CombinedOutput(); err != nil {
		return fmt.Errorf("unpacking the root file system: %w: %.200s", err, out)
	}
	// The kernel is the host's, and must get no driver from here.
	return os.RemoveAll(filepath.Join(root, "usr/bin/modprobe"))
}

// Boot does what systemd-boot does: it picks a slot, and counts the try if that is on trial.
func (d Directory) Boot(launched *pb.Release) (slot Slot, trial bool, err error) {
	if err := d.furnish(launched); err != nil {
		return "", false, err
	}
	err = change(d, func(l loader) error {
		e := l.entries[max(0, slices.IndexFunc(l.entries, func(e entry) bool { return e.kept() || e.tries == untried }))]
		if slot, trial = e.slot, !e.kept(); trial {
			return l.setTries(e, tried)
		}
		return nil
	})
	return slot, trial, err
}

// furnish gives a node what the image gives a machine. It writes nothing that is there, since the
// disk may be full.
func (d Directory) furnish(launched *pb.Release) error {
	release, err := version.Encode(launched)
	if err != nil {
		return err
	}
	files := map[string][]byte{}
	if d.Usr(A) == "" {
		files[A.file(releaseFile)], files[A.file(bundle.Options)] = release, nil
	}
	if entries, _ := os.ReadDir(filepath.Join(string(d), entriesDir)); len(entries) == 0 {
		files[entry{number: 1, slot: A}.path()] = nil
	}
	for name, data := range files {
		path := filepath.Join(string(d), name)
		if old, readErr := os.ReadFile(path); readErr != nil || !slices.Equal(old, data) {
			err = cmp.Or(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644))
		}
	}
	return err
}
