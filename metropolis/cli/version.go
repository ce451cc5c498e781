package cli

import (
	"runtime"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/internal/version"
)

func newVersionCommand(env *environment) *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print metroctl's version",
		Args:  arguments(0, 0),
		RunE: func(*cobra.Command, []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			return env.show(
				map[string]string{"version": version.String(), "platform": platform},
				[][]string{{"metroctl " + version.String() + " " + platform}})
		},
	}
}
