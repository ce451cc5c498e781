package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

func newOperationCommand(env *environment) *cobra.Command {
	return group("operation", "See and steer the work that takes nodes out of service",
		&cobra.Command{
			Use: "list", Short: "List the operations that are under way, and the latest that are not", Args: arguments(0, 0),
			RunE: env.withSession(queryTimeout, listOperations),
		},
		newOperationStateCommand(env, "pause", "Start no further node until the operation is resumed", pb.OperationState_OPERATION_STATE_PAUSED),
		newOperationStateCommand(env, "resume", "Go on with an operation that was paused or has halted", pb.OperationState_OPERATION_STATE_RUNNING),
		newOperationStateCommand(env, "abort", "End an operation. For settings, bring back those from before", pb.OperationState_OPERATION_STATE_ABORTED),
	)
}

func listOperations(ctx context.Context, s *session, _ []string) error {
	reply, err := client.Call(ctx, s.api, s.api.ListOperations, &pb.ListOperationsRequest{})
	if err != nil {
		return err
	}
	rows := [][]string{{"ID", "KIND", "SUBJECT", "USER", "STATE", "DONE", "DETAIL"}}
	for _, op := range reply.GetOperations() {
		kind := strings.ToLower(strings.ReplaceAll(strings.TrimPrefix(op.GetKind().String(), "OPERATION_KIND_"), "_", " "))
		done := fmt.Sprintf("%d/%d", op.GetNodesDone(), op.GetNodesTotal())
		rows = append(rows, []string{op.GetId(), kind, op.GetSubject(), op.GetUser(), operationState(op), done, cmp.Or(op.GetFailure(), op.GetWaiting())})
	}
	return s.env.show(messages(reply.GetOperations()), rows)
}

func operationState(op *pb.Operation) string {
	return strings.ToLower(strings.TrimPrefix(op.GetState().String(), "OPERATION_STATE_"))
}

func newOperationStateCommand(env *environment, verb, short string, state pb.OperationState) *cobra.Command {
	return &cobra.Command{
		Use: verb + " [ID]", Short: short, Args: arguments(0, 1),
		Long: "The ID may be left out while only one operation is under way. A node that is going down finishes its turn.",
		RunE: env.withSession(queryTimeout, func(ctx context.Context, s *session, args []string) (err error) {
			id := argument(args, 0)
			if id == "" {
				if id, err = s.onlyOperation(ctx); err != nil {
					return err
				}
			}
			reply, err := client.Call(ctx, s.api, s.api.SetOperationState, &pb.SetOperationStateRequest{Id: id, State: state})
			if err != nil {
				return err
			}
			return env.show(message{reply.GetOperation()}, [][]string{{fmt.Sprintf("The operation %s is %s.", id, operationState(reply.GetOperation()))}})
		}),
	}
}

func (s *session) onlyOperation(ctx context.Context) (string, error) {
	reply, err := client.Call(ctx, s.api, s.api.ListOperations, &pb.ListOperationsRequest{})
	var ids []string
	for _, op := range reply.GetOperations() {
		if op.GetState() != pb.OperationState_OPERATION_STATE_DONE && op.GetState() != pb.OperationState_OPERATION_STATE_ABORTED {
			ids = append(ids, op.GetId())
		}
	}
	switch {
	case err != nil:
		return "", err
	case len(ids) == 0:
		return "", errors.New("no operation is under way")
	case len(ids) > 1:
		return "", fmt.Errorf("several operations are under way, so name one: %s", strings.Join(ids, ", "))
	}
	return ids[0], nil
}
