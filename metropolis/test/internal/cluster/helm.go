package cluster

import (
	"context"
	"os/exec"
	"path/filepath"
	"testing"
)

// Helm runs a command of the stock helm that must succeed, and returns its stdout.
func (c *Cluster) Helm(t *testing.T, words string, args ...string) string {
	t.Helper()
	stdout, _, err := c.run(func(ctx context.Context, words string, args ...string) *exec.Cmd {
		return c.command(ctx, filepath.Join(c.out, "tools/helm"), words, args)
	}, words, args)
	Must(t, err)
	return stdout
}
