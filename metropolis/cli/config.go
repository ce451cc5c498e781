package cli

import (
	"github.com/spf13/cobra"

	"metropolis.local/metropolis/internal/config"
)

func newConfigCommand(env *environment) *cobra.Command {
	return group("config", "Work with cluster files", &cobra.Command{
		Use:   "check FILE",
		Short: "Print the settings that a cluster file gives, or name its mistake",
		Args:  arguments(1, 1),
		RunE: func(_ *cobra.Command, args []string) error {
			settings, err := config.Load(args[0])
			if err != nil {
				return err
			}
			if env.output == formatJSON {
				return env.show(message{settings}, nil)
			}
			text, err := config.Render(settings)
			if err != nil {
				return err
			}
			return env.write(text)
		},
	})
}
