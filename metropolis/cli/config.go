package cli

import (
	"github.com/spf13/cobra"

	"metropolis.local/metropolis/internal/config"
	pb "metropolis.local/proto/metropolis/v1"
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
			return env.showSettings(settings)
		},
	})
}

// showSettings prints a cluster file with its passwords hidden, since output often ends up in a log.
func (e *environment) showSettings(settings *pb.ClusterSettings) error {
	settings = config.HidePasswords(settings)
	if e.output == formatJSON {
		return e.show(message{settings}, nil)
	}
	text, err := config.Render(settings)
	if err != nil {
		return err
	}
	return e.write(text)
}
