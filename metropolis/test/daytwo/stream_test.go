package daytwo

import (
	"bufio"
	"context"
	"io"
	"strings"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
)

// A stream is a kubectl command that would print without end.
type stream struct {
	words  string
	ctx    context.Context
	output *bufio.Reader
}

// openStream returns once the command has printed a line.
func openStream(t *testing.T, c *cluster.Cluster, words string) *stream {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), c.Patience)
	cmd := c.KubectlCommand(ctx, words)
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		cancel()
		_ = cmd.Wait() // It was cut off, or is interrupted now.
	})
	s := &stream{words, ctx, bufio.NewReader(stdout)}
	s.delivers(t, "")
	return s
}

func (s *stream) delivers(t *testing.T, text string) {
	t.Helper()
	for {
		line, err := s.output.ReadString('\n')
		if err != nil {
			t.Fatalf("kubectl %s ended before it had printed %q: %v", s.words, text, err)
		}
		if strings.Contains(line, text) {
			return
		}
	}
}

func (s *stream) endsWithout(t *testing.T, text string) {
	t.Helper()
	rest, err := io.ReadAll(s.output)
	if err != nil || s.ctx.Err() != nil || strings.Contains(string(rest), text) {
		t.Fatalf("kubectl %s ran on: %v, %v\n%.1000s", s.words, err, s.ctx.Err(), rest)
	}
}
