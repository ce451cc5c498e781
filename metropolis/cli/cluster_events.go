package cli

import (
	"cmp"
	"context"
	"math"
	"strings"
	"time"

	"github.com/spf13/cobra"

	pb "metropolis.local/proto/metropolis/v1"
)

func newEventsCommand(env *environment) *cobra.Command {
	request := &pb.GetEventsRequest{}
	var tail int64
	cmd := &cobra.Command{
		Use:   "events",
		Short: "List who changed what, with elections, joins and changes of health",
		Args:  arguments(0, 0),
		RunE: func(cmd *cobra.Command, args []string) error {
			if tail >= 0 {
				request.Tail = new(uint32(min(tail, math.MaxUint32)))
			}
			body, timeout := listEvents, queryTimeout
			if request.GetFollow() {
				body, timeout = followEvents, 0
			}
			return env.withSession(timeout, func(ctx context.Context, s *session, _ []string) error { return body(ctx, s, request) })(cmd, args)
		},
	}
	cmd.Flags().BoolVarP(&request.Follow, "follow", "f", false, "go on printing new events")
	cmd.Flags().Int64Var(&tail, "tail", -1, "how many past events to print, or -1 for all")
	return cmd
}

func listEvents(ctx context.Context, s *session, request *pb.GetEventsRequest) error {
	var events []*pb.Event
	err := s.api.Await(ctx, "the cluster to answer", func(ctx context.Context) (err error) {
		events, err = s.pastEvents(ctx, request)
		return err
	})
	if err != nil {
		return err
	}
	rows := [][]string{{"TIME", "KIND", "USER", "NODE", "EVENT"}}
	for _, event := range events {
		rows = append(rows, eventRow(event))
	}
	return s.env.show(messages(events), rows)
}

// pastEvents makes one attempt. If that fails, it also returns the events that came before.
func (s *session) pastEvents(ctx context.Context, request *pb.GetEventsRequest) (events []*pb.Event, err error) {
	stream, err := s.api.GetEvents(ctx, request)
	if err != nil {
		return nil, err
	}
	err = receive(ctx, stream, false, func(reply *pb.GetEventsResponse) error {
		events = append(events, reply.GetEvent())
		return nil
	})
	return events, err
}

func followEvents(ctx context.Context, s *session, request *pb.GetEventsRequest) error {
	stream, err := s.api.GetEvents(ctx, request)
	if err != nil {
		return err
	}
	return receive(ctx, stream, true, func(reply *pb.GetEventsResponse) error {
		return s.env.showItem(reply.GetEvent(), printable(strings.Join(eventRow(reply.GetEvent()), "   ")))
	})
}

func eventRow(event *pb.Event) []string {
	return []string{
		event.GetTime().AsTime().Format(time.RFC3339),
		strings.ToLower(strings.TrimPrefix(event.GetKind().String(), "EVENT_KIND_")),
		cmp.Or(event.GetUser(), "-"),
		cmp.Or(event.GetNodeName(), event.GetNodeId(), "-"),
		event.GetMessage(),
	}
}
