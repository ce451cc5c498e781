package storage

import (
	"errors"
	"io/fs"
	"os"
	"testing"
)

func TestTreeSize(t *testing.T) {
	plant(t, "tree/file", "tree/deep/file")
	empty := must(TreeSize("tree"))
	must(0, errors.Join(os.Truncate("tree/file", 100), os.Truncate("tree/deep/file", 20)))
	if grown := must(TreeSize("tree")) - empty; grown != 120 {
		t.Errorf("the tree grew by %d bytes, want 120", grown)
	}
	if _, err := TreeSize("absent"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the size of an absent tree: %v", err)
	}
}
