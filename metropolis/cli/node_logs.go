package cli

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func newLogsCommand(env *environment) *cobra.Command {
	request := &pb.GetLogsRequest{}
	var tail int64
	var severity string
	var since time.Duration
	cmd := &cobra.Command{
		Use:               "logs NODE [PATH]",
		Short:             "Print a node's logs, or those at and beneath a path in `metroctl debug tree`",
		Long:              "PATH may be any last part that only one path has, such as kubelet or audit. The logs reach back past reboots.",
		Args:              arguments(1, 2),
		ValidArgsFunction: byPosition(env.completeNodes, nil),
		PreRunE: func(cmd *cobra.Command, args []string) (err error) {
			if cmd.Flags().Changed("since") {
				request.Since = durationpb.New(since)
			}
			if tail >= 0 {
				request.Tail = new(uint32(min(tail, math.MaxUint32)))
			}
			request.Path = argument(args, 1)
			request.MinSeverity, err = parseSeverity(severity)
			return err
		},
		RunE: env.withAnyNode(func(ctx context.Context, node *client.Node, _ []string) error {
			stream, err := node.GetLogs(ctx, request)
			if err != nil {
				return err
			}
			return receive(ctx, stream, request.GetFollow(), func(reply *pb.GetLogsResponse) error {
				if request.GetPrevious() {
					return env.showItem(reply.GetEntry(), reply.GetEntry().GetMessage())
				}
				return env.showItem(reply.GetEntry(), formatLogEntry(reply.GetEntry()))
			})
		}),
	}
	cmd.Flags().BoolVarP(&request.Follow, "follow", "f", false, "go on printing new entries")
	cmd.Flags().BoolVar(&request.Previous, "previous", false, "print the last output of the node process that crashed")
	cmd.Flags().DurationVar(&since, "since", 0, "print no entry that is older than this, such as 10m or 48h")
	cmd.Flags().Int64Var(&tail, "tail", -1, "how many past entries to print, or -1 for all")
	cmd.Flags().StringVar(&severity, "severity", "debug", "the least severity to print: debug, info, warning or error")
	completeFlag(cmd, "severity", completeWords("debug", "info", "warning", "error"))
	return cmd
}

func parseSeverity(text string) (pb.Severity, error) {
	if strings.EqualFold(text, "warn") {
		return pb.Severity_SEVERITY_WARNING, nil
	}
	if value := pb.Severity_value["SEVERITY_"+strings.ToUpper(text)]; value != 0 {
		return pb.Severity(value), nil
	}
	return 0, fmt.Errorf("unknown severity %q: use debug, info, warning or error", text)
}

// formatLogEntry indents a message's later lines, so that none can pass for an entry.
func formatLogEntry(entry *pb.LogEntry) string {
	return fmt.Sprintf("%s %-7s %s: %s",
		entry.GetTime().AsTime().Format("2006-01-02T15:04:05.000Z"),
		strings.TrimPrefix(entry.GetSeverity().String(), "SEVERITY_"),
		printable(orRoot(entry.GetPath())),
		strings.ReplaceAll(strings.TrimRight(entry.GetMessage(), "\n"), "\n", "\n    "))
}

// orRoot names the root of a node's tree, whose path is empty.
func orRoot(path string) string { return cmp.Or(path, "(root)") }
