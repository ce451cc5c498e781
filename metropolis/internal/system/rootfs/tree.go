//go:build linux

package main

import (
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
)

// A tree is a file system in memory, by path with no leading slash. All of it belongs to root.
type tree map[string]entry

type entry struct {
	mode fs.FileMode
	data []byte // a file's contents, or a link's target
}

// add puts e at name, and makes the directories above it.
func (t tree) add(name string, e entry) {
	t[name] = e
	if parent := path.Dir(name); parent != "." && t[parent].mode == 0 {
		t.dirs(parent)
	}
}

func (t tree) dirs(names ...string) {
	for _, name := range names {
		t.add(name, entry{mode: fs.ModeDir | 0o755})
	}
}

func (t tree) link(name, target string) { t.add(name, entry{fs.ModeSymlink | 0o777, []byte(target)}) }

func (t tree) text(name, text string) { t.add(name, entry{0o644, []byte(text)}) }

func (t tree) copy(name, source string, mode fs.FileMode) error {
	data, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	t.add(name, entry{mode, data})
	return nil
}

// names lists the paths, each directory before what it holds.
func (t tree) names() []string { return slices.Sorted(maps.Keys(t)) }
