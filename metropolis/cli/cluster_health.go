package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/client/health"
)

// surveyTimeout is what --timeout defaults to for health: enough for 5,000 nodes that are all switched off.
const surveyTimeout = 2 * time.Minute

func newHealthCommand(env *environment) *cobra.Command {
	return &cobra.Command{
		Use: "health", Short: "Say what is wrong with the cluster, and what to do about it", Args: arguments(0, 0),
		Long: "It asks every node, needs no quorum, and exits with status 1 if it finds a problem.",
		RunE: env.withSession(surveyTimeout, func(ctx context.Context, s *session, _ []string) error {
			survey, err := health.Take(ctx, s.api)
			if err != nil {
				return err
			}
			report := survey.Judge()
			if env.output == formatTable {
				err = env.printf("%s", describeHealth(report))
			} else {
				err = env.show(report, nil)
			}
			if err == nil && !report.Healthy {
				return errors.New("the cluster is not healthy")
			}
			return err
		}),
	}
}

func describeHealth(r health.Report) string {
	var paragraphs []string
	for _, f := range r.Findings {
		paragraphs = append(paragraphs, fmt.Sprintf("%s  %s  (%s)\n  %s\n  Next: %s",
			strings.ToUpper(string(f.Severity)), printable(cmp.Or(f.Node, "cluster")), f.Check, printable(f.Cause), printable(f.Next)))
	}
	if r.Healthy {
		paragraphs = append(paragraphs, fmt.Sprintf("The cluster is healthy. Nodes checked: %d.", r.Nodes))
	}
	return strings.Join(paragraphs, "\n\n")
}
