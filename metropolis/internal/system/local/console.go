package local

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"metropolis.local/metropolis/internal/system/pid1"
)

const (
	// crashLimit is how many crashes of the node process Watch takes for a loop.
	crashLimit = 3

	tailBytes = 256 << 10
	tailLines = 15
)

// Watch returns nil when ctx ends. Before that it returns an error with the
// cause if the node fails to boot, stops, or keeps crashing. It only reads c.
func (c *Cluster) Watch(ctx context.Context, name string) error {
	node, err := c.Node(name)
	if err != nil {
		return err
	}
	n := *node
	p, err := findInit(n)
	if err != nil {
		return err
	}
	if p != nil {
		defer p.close()
		earlier := len(withPrefix(c.console(n), pid1.CrashedPrefix))
		// A machine that cannot boot stays on, to show why.
		for !p.exited(watchInterval) && len(withPrefix(c.console(n), pid1.BootFailedPrefix)) == 0 {
			if ctx.Err() != nil {
				return nil
			}
			if lines := c.console(n); len(withPrefix(lines, pid1.CrashedPrefix)) >= earlier+crashLimit {
				causes := append(withPrefix(lines, "panic: "), withPrefix(lines, "fatal error: ")...)
				return fmt.Errorf("%s keeps crashing: %s\n%s", n.Name(), last(causes, 1), c.ConsoleTail(n))
			}
		}
	}
	if causes := withPrefix(c.console(n), pid1.BootFailedPrefix); len(causes) > 0 {
		return fmt.Errorf("%s failed to boot: %s", n.Name(), last(causes, 1))
	}
	return fmt.Errorf("%s has stopped\n%s", n.Name(), c.ConsoleTail(n))
}

// ConsoleTail quotes the end of a node's console, for an error message.
func (c *Cluster) ConsoleTail(n Node) string {
	return fmt.Sprintf("%s ends:\n  %s", c.consolePath(n), last(c.console(n), tailLines))
}

func (c *Cluster) consolePath(n Node) string { return filepath.Join(c.nodeDir(n), "console.log") }

// console returns the recent lines of a node's console, or why it cannot.
func (c *Cluster) console(n Node) []string {
	file, err := os.Open(c.consolePath(n))
	if err != nil {
		return []string{err.Error()}
	}
	defer func() { _ = file.Close() }()      // only read
	_, _ = file.Seek(-tailBytes, io.SeekEnd) // a shorter file stays at its start
	data, err := io.ReadAll(file)
	if err != nil {
		return []string{err.Error()}
	}
	return strings.FieldsFunc(string(data), func(r rune) bool { return r == '\n' || r == '\r' })
}

// withPrefix returns the rest of each line that begins with prefix.
func withPrefix(lines []string, prefix string) (found []string) {
	for _, line := range lines {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			found = append(found, rest)
		}
	}
	return found
}

func last(lines []string, n int) string { return strings.Join(lines[max(0, len(lines)-n):], "\n  ") }
