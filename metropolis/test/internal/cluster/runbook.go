package cluster

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Runbook runs, in order, the metroctl commands in the sh blocks under a heading of a file in docs,
// and returns their stdout. Each must succeed, and each question is answered with yes. A word that
// is a key of replacements gives way to its value.
func (c *Cluster) Runbook(t *testing.T, doc, heading string, replacements map[string]string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(c.out, "../docs", doc))
	Must(t, err)
	commands := commandsUnder(string(text), heading)
	if len(commands) == 0 {
		t.Fatalf("docs/%s has no metroctl command under the heading %q", doc, heading)
	}
	var stdout strings.Builder
	for _, command := range commands {
		if strings.ContainsAny(command, "|<>$'\"`\\;&") {
			t.Fatalf("docs/%s: %q needs a shell, and runbooks are run without one", doc, command)
		}
		args := strings.Fields(command)
		for i, word := range args {
			if replacement, ok := replacements[word]; ok {
				args[i] = replacement
			}
		}
		if !slices.Contains(args, "kubectl") {
			args = append(args, "--yes")
		}
		t.Log("metroctl", command)
		words := min(2, len(args)) // MetroctlCommand knows `local up` by these.
		stdout.WriteString(c.Metroctl(t, strings.Join(args[:words], " "), args[words:]...))
	}
	return stdout.String()
}

// commandsUnder returns what follows "metroctl" on each line of the sh blocks between a heading and the next.
func commandsUnder(markdown, heading string) (commands []string) {
	var section, fence string
	for line := range strings.Lines(markdown) {
		switch line = strings.TrimSpace(line); {
		case strings.HasPrefix(line, "```") && fence == "":
			fence = line
		case line == "```":
			fence = ""
		case strings.HasPrefix(line, "#") && fence == "":
			section = strings.TrimLeft(line, "# ")
		case section == heading && fence == "```sh":
			line, _, _ = strings.Cut(line, " #")
			if command, ok := strings.CutPrefix(line, "metroctl "); ok {
				commands = append(commands, strings.TrimSpace(command))
			}
		}
	}
	return commands
}
