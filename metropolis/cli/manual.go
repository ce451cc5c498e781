package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"metropolis.local/metropolis/internal/version"
)

// newManualCommand is for the build, which makes the reference and the man pages of the commands' own help.
func newManualCommand(env *environment) *cobra.Command {
	cmd := group("manual", "Write metroctl's documentation", &cobra.Command{
		Use:   "markdown",
		Short: "Print the reference",
		Args:  arguments(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error {
			var page strings.Builder
			fmt.Fprintf(&page, "# metroctl reference\n\n`make generate` writes this from the commands' help. [The guide](../cli.md) "+
				"has the rules that they share. Every command takes:\n\n```\n%s```\n", cmd.Root().PersistentFlags().FlagUsages())
			describeCommands(&page, cmd.Root())
			return env.write([]byte(page.String()))
		},
	}, &cobra.Command{
		Use:   "man DIRECTORY",
		Short: "Write a man page for each command",
		Args:  arguments(1, 1),
		RunE: func(cmd *cobra.Command, args []string) error {
			cmd.Root().DisableAutoGenTag = true
			return doc.GenManTree(cmd.Root(), &doc.GenManHeader{Source: "Metropolis " + version.String(), Manual: "Metropolis"}, args[0])
		},
	})
	cmd.Hidden = true
	return cmd
}

func describeCommands(page *strings.Builder, parent *cobra.Command) {
	for _, cmd := range parent.Commands() {
		if !cmd.IsAvailableCommand() || cmd.Name() == "completion" {
			continue
		}
		// A mere group, with no flags or arguments of its own, needs no section.
		if !cmd.HasSubCommands() || cmd.HasAvailableLocalFlags() || cmd.Use != cmd.Name() {
			fmt.Fprintf(page, "\n## %s\n\n%s.\n\n```\n%s\n", cmd.CommandPath(), cmd.Short, cmd.UseLine())
			for _, part := range []string{cmd.Long, cmd.LocalFlags().FlagUsages(), cmd.Example} {
				if part != "" {
					fmt.Fprintf(page, "\n%s\n", strings.TrimRight(part, "\n"))
				}
			}
			page.WriteString("```\n")
		}
		describeCommands(page, cmd)
	}
}
