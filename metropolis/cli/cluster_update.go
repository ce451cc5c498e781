package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/system/bundle"
	pb "metropolis.local/proto/metropolis/v1"
)

func newUpdateCommand(env *environment) *cobra.Command {
	var noWait bool
	request := &pb.StartUpdateRequest{}
	cmd := &cobra.Command{
		Use: "update BUNDLE", Short: "Update every node to the release in a bundle", Args: arguments(1, 1),
		Long: "Members go one at a time, and then the other nodes in batches. Each worker is drained first.\n" +
			"A node that does not come back healthy falls back by itself, and the update halts.\n" +
			"The cluster carries it out, so this command may be interrupted, and run again to follow.",
		ValidArgsFunction: byPosition(completeFiles, nil),
		RunE: env.withSession(0, func(ctx context.Context, s *session, args []string) error {
			started, err := s.startUpdate(ctx, args[0], request)
			if err != nil {
				return err
			}
			for _, warning := range started.GetPlan().GetWarnings() {
				env.warnf("%s", warning)
			}
			if request.GetDryRun() {
				return env.show(message{started}, planRows(started.GetUpdate(), started.GetPlan()))
			}
			return s.followUpdate(ctx, started.GetUpdate(), noWait)
		}),
	}
	cmd.Flags().BoolVar(&request.DryRun, "dry-run", false, "check the bundle and the cluster, and print the plan")
	cmd.Flags().Uint32Var(&request.BatchSize, "batch", 0, "how many nodes that are not members go at once (default: a tenth of them)")
	addNoWaitFlag(cmd, &noWait)
	cmd.AddCommand(
		&cobra.Command{
			Use: "status", Short: "Show how far the latest update has come", Args: arguments(0, 0),
			RunE: env.withSession(queryTimeout, showUpdate),
		},
		newUpdateStateCommand(env, "pause", "Start no further node until the update is resumed", pb.UpdateState_UPDATE_STATE_PAUSED),
		newUpdateStateCommand(env, "resume", "Go on with an update that was paused or has halted", pb.UpdateState_UPDATE_STATE_RUNNING),
		newUpdateStateCommand(env, "abort", "End an update, and leave each node on the release that it runs", pb.UpdateState_UPDATE_STATE_ABORTED),
	)
	return cmd
}

func (s *session) startUpdate(ctx context.Context, path string, request *pb.StartUpdateRequest) (*pb.StartUpdateResponse, error) {
	b, err := bundle.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot update from %s: %w", path, err)
	}
	defer b.Close()
	// This finds the curators, and waits out an election, which the upload itself would not.
	asking, cancel := s.env.limit(ctx, queryTimeout)
	defer cancel()
	if _, err := s.api.AllNodes(asking); err != nil {
		return nil, err
	}
	stream, err := s.api.StartUpdate(ctx)
	if err != nil {
		return nil, err
	}
	request.Manifest = b.Signed
	// If the curator has ended the call, CloseAndRecv says why.
	if stream.Send(request) == nil && !request.GetDryRun() {
		if err := s.env.upload(b.File, "Uploading", func(data []byte) error { return stream.Send(&pb.StartUpdateRequest{Data: data}) }); err != nil {
			return nil, err
		}
	}
	return stream.CloseAndRecv()
}

func newUpdateStateCommand(env *environment, verb, short string, state pb.UpdateState) *cobra.Command {
	var noWait bool
	cmd := &cobra.Command{
		Use: verb, Short: short, Args: arguments(0, 0),
		RunE: env.withSession(0, func(ctx context.Context, s *session, _ []string) error {
			asking, cancel := env.limit(ctx, queryTimeout)
			defer cancel()
			reply, err := client.Call(asking, s.api, s.api.SetUpdateState, &pb.SetUpdateStateRequest{State: state})
			if err != nil {
				return err
			}
			return s.followUpdate(ctx, reply.GetUpdate(), noWait)
		}),
	}
	addNoWaitFlag(cmd, &noWait)
	return cmd
}

// followUpdate waits until no node is under way, and none will be. It succeeds if the update is then
// done, or in the state that it was asked to take.
func (s *session) followUpdate(ctx context.Context, asked *pb.Update, noWait bool) error {
	to := asked.GetRelease().GetVersion()
	if noWait {
		return s.env.done("The update to %s is %s; see `metroctl cluster update status`.", to, stateName(asked))
	}
	var now *pb.GetUpdateResponse
	var done []string
	err := s.api.Await(ctx, "the update", func(ctx context.Context) error {
		reply, err := s.api.GetUpdate(ctx, &pb.GetUpdateRequest{})
		if err != nil {
			return err
		}
		if reply.GetUpdate().GetBundleId() != asked.GetBundleId() {
			return errors.New("another update has been started meanwhile; see `metroctl cluster update status`")
		}
		for _, name := range reply.GetPlan().GetDone() {
			if now != nil && !slices.Contains(done, name) {
				s.env.notef("%s runs %s", name, to)
			}
		}
		now, done = reply, reply.GetPlan().GetDone()
		if u := now.GetUpdate(); u.GetState() == pb.UpdateState_UPDATE_STATE_RUNNING || len(u.GetTurns()) > 0 {
			return client.NotYet(describeUpdate(now))
		}
		return nil
	})
	if err != nil {
		return err
	}
	switch u := now.GetUpdate(); u.GetState() {
	case pb.UpdateState_UPDATE_STATE_DONE:
		return s.finishUpdate(ctx, now)
	case asked.GetState():
		return s.env.done("The update to %s is %s.", to, describeUpdate(now))
	case pb.UpdateState_UPDATE_STATE_HALTED:
		return fmt.Errorf("the update to %s has halted: %s\nNo further node is touched. Give another bundle, or run `metroctl cluster update resume` or `abort`", to, u.GetFailure())
	}
	return fmt.Errorf("the update to %s was %s meanwhile", to, stateName(now.GetUpdate()))
}

// finishUpdate also waits for the controllers to take on a new minor version of Kubernetes.
func (s *session) finishUpdate(ctx context.Context, result *pb.GetUpdateResponse) error {
	cluster, err := s.cluster(ctx)
	if err == nil && cluster.GetRollout() != nil {
		err = s.awaitSettings(ctx, cluster.GetSettingsGeneration())
	}
	if err != nil {
		return err
	}
	to := result.GetUpdate().GetRelease().GetVersion()
	if silent := result.GetPlan().GetSilent(); len(silent) > 0 {
		s.env.warnf("passed over for being silent: %s; run this update again when that has changed", strings.Join(silent, ", "))
		return s.env.done("Every node that answers runs %s.", to)
	}
	return s.env.done("The cluster runs %s.", to)
}

func showUpdate(ctx context.Context, s *session, _ []string) error {
	reply, err := client.Call(ctx, s.api, s.api.GetUpdate, &pb.GetUpdateRequest{})
	if err != nil {
		return err
	}
	if s.env.output == formatTable {
		if reply.GetUpdate() == nil {
			return s.env.printf("The cluster has never been updated.")
		}
		if err := s.env.printf("The update to %s is %s\n", printable(reply.GetUpdate().GetRelease().GetVersion()), printable(describeUpdate(reply))); err != nil {
			return err
		}
	}
	return s.env.show(message{reply}, planRows(reply.GetUpdate(), reply.GetPlan()))
}

func stateName(u *pb.Update) string {
	return strings.ToLower(strings.TrimPrefix(u.GetState().String(), "UPDATE_STATE_"))
}

// describeUpdate reads like "running, with 1 of 4 nodes done; node-2: it is rebooting".
func describeUpdate(reply *pb.GetUpdateResponse) string {
	u, plan := reply.GetUpdate(), reply.GetPlan()
	total := len(plan.GetDone()) + len(plan.GetSilent())
	for _, batch := range plan.GetBatches() {
		total += len(batch.GetNodes())
	}
	parts := []string{fmt.Sprintf("%s, with %d of %d nodes done", stateName(u), len(plan.GetDone()), total), u.GetFailure(), u.GetWaiting()}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "; ")
}

func planRows(u *pb.Update, plan *pb.UpdatePlan) [][]string {
	rows := [][]string{{"NODE", "BATCH", "STEP"}}
	for _, name := range plan.GetDone() {
		rows = append(rows, []string{name, "", "runs " + u.GetRelease().GetVersion()})
	}
	steps := map[string]string{}
	for _, turn := range u.GetTurns() {
		steps[turn.GetName()] = strings.ToLower(strings.TrimPrefix(turn.GetStep().String(), "TURN_STEP_"))
	}
	for i, batch := range plan.GetBatches() {
		for _, name := range batch.GetNodes() {
			rows = append(rows, []string{name, fmt.Sprint(i + 1), cmp.Or(steps[name], "to take "+u.GetRelease().GetVersion())})
		}
	}
	for _, name := range plan.GetSilent() {
		rows = append(rows, []string{name, "", "passed over: it is silent"})
	}
	return rows
}
