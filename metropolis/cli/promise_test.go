package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

const promisedCommands = "testdata/commands.txt"

func TestCommandsAndFlagsAreAsPromised(t *testing.T) {
	text, err := os.ReadFile(promisedCommands)
	if err != nil {
		t.Fatal(err)
	}
	promised := strings.Split(strings.TrimSpace(string(text)), "\n")
	present := surface(newRootCommand(&environment{output: formatTable}))
	for _, line := range promised {
		if !slices.Contains(present, line) {
			t.Errorf("users rely on this, and it is gone or changed: %s", line)
		}
	}
	for _, line := range present {
		if !slices.Contains(promised, line) {
			t.Errorf("if this is to stay for good, add it to %s: %s", promisedCommands, line)
		}
	}
}

// surface has a line for each name, and each flag, of cmd and of the commands under it.
func surface(cmd *cobra.Command) []string {
	lines := []string{cmd.CommandPath()}
	for _, alias := range cmd.Aliases {
		lines = append(lines, cmd.Parent().CommandPath()+" "+alias)
	}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		lines = append(lines, fmt.Sprintf("%s --%s %s %q", cmd.CommandPath(), f.Name, f.Value.Type(), f.DefValue))
		if f.Shorthand != "" {
			lines = append(lines, fmt.Sprintf("%s -%s --%s", cmd.CommandPath(), f.Shorthand, f.Name))
		}
	})
	for _, child := range cmd.Commands() {
		if child.Name() != "manual" { // It is for the build alone.
			lines = append(lines, surface(child)...)
		}
	}
	return lines
}
