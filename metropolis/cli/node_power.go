package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// electionPatience is how long a command waits for a curator before it calls the node directly.
const electionPatience = 8 * time.Second

// A powerCommand is one run of `node reboot`, `poweroff` or `rollback`.
type powerCommand struct {
	*session
	request                 *pb.StartOperationRequest
	noWait, noDrain, direct bool
	members                 int // how many the cluster has
	// result is the message for each node that is done, with %s for its name.
	result string
}

func newPowerCommand(env *environment, kind pb.OperationKind, cmd *cobra.Command, run func(context.Context, *powerCommand, []string) error) (*cobra.Command, *powerCommand) {
	p := &powerCommand{request: &pb.StartOperationRequest{Kind: kind}}
	cmd.RunE = func(cmd *cobra.Command, names []string) (err error) {
		if p.request.GetAll() == (len(names) > 0) {
			return fmt.Errorf("an argument is missing, or comes with --all; usage: %s", cmd.UseLine())
		}
		if p.session, err = env.connect(cmd.Context()); err != nil {
			return err
		}
		defer p.close()
		return run(cmd.Context(), p, names)
	}
	cmd.ValidArgsFunction = env.completeNodes
	cmd.Flags().BoolVar(&p.noWait, "no-wait", false, "return once the node has begun to stop, or with several, once the cluster has the request")
	cmd.Flags().BoolVar(&p.noDrain, "no-drain", false, "do not move a worker's pods first")
	cmd.Flags().BoolVar(&p.direct, "direct", false, "call one node itself, with no drain and no wait for other operations")
	return cmd, p
}

const powerHelp = "The cluster carries it out, so this command may be interrupted: see `metroctl operation list`.\n" +
	"If the cluster cannot, as with no quorum, one node is called directly and is not drained."

func newRebootCommand(env *environment) *cobra.Command {
	cmd := &cobra.Command{Use: "reboot NODE...", Short: "Drain nodes and reboot them, in turn", Long: powerHelp}
	cmd, p := newPowerCommand(env, pb.OperationKind_OPERATION_KIND_REBOOT, cmd, shutDown(pb.ShutdownAction_SHUTDOWN_ACTION_REBOOT))
	p.result = "%s has rebooted"
	cmd.Flags().BoolVar(&p.request.All, "all", false, "every node that sends heartbeats, the members first")
	cmd.Flags().Uint32Var(&p.request.BatchSize, "batch", 1, "how many nodes that are not members go at once")
	return cmd
}

func newPowerOffCommand(env *environment) *cobra.Command {
	cmd := &cobra.Command{Use: "poweroff NODE...", Short: "Drain nodes and power them off, in turn", Long: powerHelp}
	cmd, p := newPowerCommand(env, pb.OperationKind_OPERATION_KIND_POWER_OFF, cmd, shutDown(pb.ShutdownAction_SHUTDOWN_ACTION_POWER_OFF))
	p.result = "%s has stopped, and is powering off"
	return cmd
}

func shutDown(action pb.ShutdownAction) func(context.Context, *powerCommand, []string) error {
	return func(ctx context.Context, p *powerCommand, names []string) error {
		nodes, preview, err := p.preview(ctx, names)
		if err != nil {
			return err
		}
		if preview == nil {
			d := &shutdown{session: p.session, action: action, noWait: p.noWait}
			return aboutNode(names[0], d.run(ctx, names[0]))
		}
		return p.run(ctx, nodes, preview, "", 2*changeTimeout) // pods stop, then a server's firmware starts
	}
}

// preview returns the nodes in the operation's order, and the cluster's answer to a dry run. With no
// answer and no error, the one node is to be called directly.
func (p *powerCommand) preview(ctx context.Context, names []string) ([]*pb.Node, *pb.StartOperationResponse, error) {
	if p.direct && len(names) != 1 {
		return nil, nil, errors.New("--direct takes one node")
	} else if p.direct {
		return nil, nil, nil
	}
	patience := electionPatience
	if len(names) != 1 {
		patience = queryTimeout
	}
	finding, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	all, err := p.api.AllNodes(finding)
	p.members = len(holders(all, consensusMember))
	for _, name := range names {
		if err == nil {
			var found client.Location
			found, err = lookup(p.api.Directory(), name)
			p.request.Nodes, err = append(p.request.Nodes, selector(&pb.Node{Id: found.ID})), aboutNode(name, err)
		}
	}
	var preview *pb.StartOperationResponse
	if err == nil {
		if p.request.DryRun = true; p.noDrain {
			p.request.Drain = pb.DrainMode_DRAIN_MODE_NONE
		}
		asking, cancel := p.env.limit(ctx, queryTimeout)
		defer cancel()
		preview, err = client.Call(asking, p.api, p.api.StartOperation, p.request)
	}
	if err != nil && len(names) == 1 && ctx.Err() == nil && needsDirectCall(err, names[0]) {
		p.env.warnf("calling %s directly, with no drain: %s", names[0], client.Explain(err))
		return nil, nil, nil
	}
	var nodes []*pb.Node
	for _, id := range preview.GetOperation().GetPending() {
		nodes = append(nodes, cmp.Or(nodeByID(all, id), &pb.Node{Id: id, Name: id}))
	}
	return nodes, preview, err
}

// needsDirectCall reports whether an error leaves the node itself to be asked.
func needsDirectCall(err error, name string) bool {
	return client.Transient(err) || status.Code(err) == codes.Unimplemented || errors.Is(err, client.ErrDeleted) || errors.Is(err, errUnknownNode) && isAddress(name) ||
		slices.ContainsFunc(status.Convert(err).Details(), func(detail any) bool { _, is := detail.(*pb.NeedsDirectCall); return is })
}

// run asks if there is a question or the quorum is at stake, and then starts the operation and follows it.
func (p *powerCommand) run(ctx context.Context, nodes []*pb.Node, preview *pb.StartOperationResponse, question string, timeoutEach time.Duration) error {
	f := p.newFollower()
	f.see(preview.GetOperation())
	if needed := preview.GetQuorumNeeds(); len(needed) > 0 {
		p.request.AcceptQuorumLoss = true
		question += " " + quorumWarning(strings.Join(needed, " or "))
	}
	if question != "" {
		if err := p.env.confirm(ctx, strings.TrimSpace(question)); err != nil {
			return err
		}
	}
	ctx, cancel := p.env.limit(ctx, time.Duration(len(nodes))*timeoutEach)
	defer cancel()
	p.request.DryRun, p.request.Id = false, preview.GetOperation().GetId()
	started, err := client.Call(ctx, p.api, p.api.StartOperation, p.request)
	if err != nil {
		return err
	}
	if f.see(started.GetOperation()); p.noWait && len(nodes) > 1 {
		return p.env.done("The operation %s has begun; see `metroctl operation list`.", f.op.GetId())
	}
	return p.follow(ctx, f, nodes, preview.GetQuorumNeeds())
}

func (p *powerCommand) follow(ctx context.Context, f *follower, nodes []*pb.Node, quorumNeeds []string) error {
	last, poweringOff := nodes[len(nodes)-1], p.request.GetKind() == pb.OperationKind_OPERATION_KIND_POWER_OFF
	endsCluster := last.GetSeat() != nil && (p.members == 1 || slices.Contains(quorumNeeds, last.GetName()))
	var cutShort bool
	err := p.api.Await(ctx, "the operation "+f.op.GetId(), func(ctx context.Context) error {
		err := p.api.CheckOperation(ctx, f.op.GetId(), f.see)
		acting := slices.ContainsFunc(f.op.GetTurns(), func(turn *pb.Turn) bool { return turn.GetStep() == pb.TurnStep_TURN_STEP_ACT })
		// The last node may have taken the quorum with it, and then no curator can tell.
		unanswered := err != nil && !isNotYet(err) && !hasStopped(err) && endsCluster && int(f.op.GetNodesDone())+1 >= len(nodes) && (acting || f.op.GetWaiting() == "")
		if cutShort = p.noWait && acting || unanswered && (poweringOff || p.noWait) && p.isSilent(ctx, last); cutShort {
			return nil
		}
		return err
	})
	switch {
	case err != nil && !hasStopped(err):
		return fmt.Errorf("%w\nThe cluster goes on with it. To stop it, run `metroctl operation abort %s`", err, f.op.GetId())
	case cutShort && p.noWait:
		return p.env.done("%s is stopping", last.GetName())
	}
	for _, node := range nodes {
		if err == nil {
			err = p.env.done(p.result, node.GetName())
		}
	}
	return err
}

func (p *powerCommand) isSilent(ctx context.Context, node *pb.Node) bool {
	asking, cancel := context.WithTimeout(context.WithoutCancel(ctx), attemptTimeout/2)
	defer cancel()
	_, err := p.api.NodeStatus(asking, client.Location{ID: node.GetId(), Address: node.GetStatus().GetExternalAddress()})
	return client.Transient(err)
}

func quorumWarning(member string) string {
	return fmt.Sprintf("The cluster has no quorum without %s. Until it is back, pods run on but nothing can be changed.", member)
}
