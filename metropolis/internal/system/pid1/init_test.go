package pid1

// Init and Run are tested in real namespaces by package local, which makes them.

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestRefusesOutsideANode(t *testing.T) {
	if err := checkRoot(); err == nil {
		t.Fatal("the host's root was taken for a node's")
	}
	if err := RequireInit(); err == nil {
		t.Error("RequireInit passed")
	}
	if status := Init(); status != exitBootFailed {
		t.Errorf("Init returned %d", status)
	}
}

func TestBoundedFileKeepsTheLatestWholeLines(t *testing.T) {
	const limit = 1000
	file, err := os.OpenFile(filepath.Join(t.TempDir(), "console"), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	all := "\n"
	for i := range 1000 {
		line := fmt.Sprintf("line %d\n", i)
		all += line
		_, _ = boundedFile{file, limit}.Write([]byte(line))
		kept, err := os.ReadFile(file.Name())
		if err != nil || len(kept) > limit || len(kept) < min(len(all)-1, limit/3) || !strings.HasSuffix(all, "\n"+string(kept)) {
			t.Fatalf("after line %d the file holds %q (%v)", i, kept, err)
		}
	}
}
