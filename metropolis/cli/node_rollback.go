package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// rollbackTimeout covers a trial, and a boot on either side.
const rollbackTimeout = 6 * changeTimeout

// rollback is a reboot into the node's other slot.
type rollback struct{ shutdown }

func newRollbackCommand(env *environment) *cobra.Command {
	cmd := &cobra.Command{
		Use: "rollback NODE", Short: "Drain a node, and reboot it into the release that it ran before", Args: arguments(1, 1),
		Long: "That release is on trial, as in an update.\n" + powerHelp,
	}
	cmd, _ = newPowerCommand(env, pb.OperationKind_OPERATION_KIND_ROLLBACK, cmd, func(ctx context.Context, p *powerCommand, names []string) error {
		r := &rollback{shutdown{session: p.session, noWait: p.noWait}}
		return aboutNode(names[0], r.run(ctx, p, names[0]))
	})
	return cmd
}

func (r *rollback) run(ctx context.Context, p *powerCommand, name string) (err error) {
	checking, cancel := r.env.limit(ctx, queryTimeout)
	defer cancel()
	if r.target, r.before, err = r.reach(checking, name); err != nil {
		return err
	}
	reply, err := r.request(checking, true)
	if err != nil {
		return err
	}
	// It always asks, since a second run would undo the first.
	to := reply.GetRelease().GetVersion()
	question := fmt.Sprintf("This reboots %s from %s into %s.", r.target.Name, r.before.GetNode().GetStatus().GetVersion(), to)
	nodes, preview, err := p.preview(ctx, []string{name})
	if err != nil {
		return err
	}
	if preview != nil {
		p.result = "%s runs " + strings.ReplaceAll(to, "%", "%%")
		if err := p.run(ctx, nodes, preview, question, rollbackTimeout); status.Code(err) != codes.Unimplemented {
			return err
		}
		// The node is a member, and the curator of the release that it has returned to knows no operation.
		ctx, cancel := r.env.limit(ctx, rollbackTimeout)
		defer cancel()
		return r.awaitKept(ctx, to, func(slot *pb.SlotStatus) bool {
			return slot.GetAttempt() != r.before.GetNode().GetStatus().GetSlot().GetAttempt()
		})
	}
	if err := r.env.confirm(ctx, strings.TrimSpace(question+" "+r.quorumLoss(ctx))); err != nil {
		return err
	}

	ctx, cancel = r.env.limit(ctx, rollbackTimeout)
	defer cancel()
	if reply, err = r.request(ctx, false); err != nil {
		return err
	}
	if r.noWait {
		return r.env.done("%s is stopping", r.target.Name)
	}
	return r.awaitKept(ctx, to, func(slot *pb.SlotStatus) bool { return slot.GetAttempt() == reply.GetAttempt() })
}

// awaitKept asks the node itself. isOurs picks this rollback's report from those of other trials.
func (r *rollback) awaitKept(ctx context.Context, to string, isOurs func(*pb.SlotStatus) bool) error {
	if err := client.Await(ctx, "it to keep "+to, func(ctx context.Context) error { return r.kept(ctx, isOurs) }); err != nil {
		return err
	}
	return r.env.done("%s runs %s", r.target.Name, to)
}

func (r *rollback) request(ctx context.Context, dryRun bool) (reply *pb.RollbackResponse, err error) {
	err = r.api.Ask(ctx, r.target, attemptTimeout, func(ctx context.Context, node *client.Node) error {
		reply, err = node.Rollback(ctx, &pb.RollbackRequest{DryRun: dryRun})
		return err
	})
	return reply, err
}

func (r *rollback) kept(ctx context.Context, isOurs func(*pb.SlotStatus) bool) error {
	if err := r.returned(ctx); err != nil {
		return err
	}
	now, err := r.api.NodeStatus(ctx, r.target)
	switch slot := now.GetNode().GetStatus().GetSlot(); {
	case err != nil:
		return err
	case isOurs(slot) && slot.GetPhase() == pb.SlotPhase_SLOT_PHASE_KEPT:
		return nil
	case isOurs(slot) && slot.GetPhase() == pb.SlotPhase_SLOT_PHASE_FAILED:
		return errors.New(slot.GetFailure())
	}
	return client.NotYet("it is on trial")
}
