package cluster

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// Terminal is a tmux server of the test's own, with one window.
type Terminal struct {
	socket      string
	environment []string
}

// StartTerminal runs metroctl in a terminal. When that ends, the screen shows "exit status N".
func (c *Cluster) StartTerminal(t *testing.T, width, height int, words string) Terminal {
	t.Helper()
	term := Terminal{filepath.Join(c.dir, "tmux.sock"), append(c.environment(), "LANG=C.UTF-8")}
	startInBackground(t, term.command("-D", "-f", "/dev/null"))
	Eventually(t, "tmux to listen", func() error { return term.command("-N", "set-option", "-g", "status", "off").Run() })
	term.run(t, append([]string{
		"new-session", "-d", "-x", strconv.Itoa(width), "-y", strconv.Itoa(height),
		"/bin/sh", "-c", `"$@"; echo "exit status $?"; read -r line`, "sh", c.metroctl(),
	}, strings.Fields(words)...)...)
	return term
}

func (term Terminal) command(args ...string) *exec.Cmd {
	cmd := exec.Command("tmux", append([]string{"-S", term.socket}, args...)...)
	cmd.Env = term.environment
	return cmd
}

func (term Terminal) run(t *testing.T, args ...string) string {
	t.Helper()
	// With -N, a client starts no server of its own.
	output, err := term.command(append([]string{"-N"}, args...)...).CombinedOutput()
	if err != nil {
		t.Fatalf("tmux %q: %v\n%s", args, err, output)
	}
	return string(output)
}

// Press types keys, by tmux's names for them.
func (term Terminal) Press(t *testing.T, keys ...string) {
	t.Helper()
	term.run(t, append([]string{"send-keys"}, keys...)...)
}

// Resize changes the size of the window.
func (term Terminal) Resize(t *testing.T, width, height int) {
	t.Helper()
	term.run(t, "resize-window", "-x", strconv.Itoa(width), "-y", strconv.Itoa(height))
}

// Await waits until the screen matches all the patterns at once.
func (term Terminal) Await(t *testing.T, patterns ...string) {
	t.Helper()
	Eventually(t, "the screen", func() error {
		screen := term.run(t, "capture-pane", "-p")
		for _, pattern := range patterns {
			if !regexp.MustCompile(pattern).MatchString(screen) {
				return fmt.Errorf("want %q in:\n%s", pattern, screen)
			}
		}
		return nil
	})
}
