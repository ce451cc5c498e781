package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"

	"metropolis.local/metropolis/internal/config"
	pb "metropolis.local/proto/metropolis/v1"
)

// rolloutTimeout is what --timeout defaults to for a change that takes the nodes in turn.
const rolloutTimeout = time.Hour

func newClusterConfigCommand(env *environment) *cobra.Command {
	var noWait bool
	set := &cobra.Command{
		Use: "set FILE", Short: "Change the cluster's settings, one node at a time", Args: arguments(1, 1),
		Long: "The file replaces all the settings, so start from what `metroctl cluster config get` prints.\n" +
			"The change stops at the first node that turns unhealthy. To undo it, set the old file again.",
		RunE: env.withSession(rolloutTimeout, func(ctx context.Context, s *session, args []string) error {
			generation, err := s.storeSettings(ctx, args[0])
			if err != nil {
				return err
			}
			if noWait {
				return env.done("The cluster will take the settings in %s.", args[0])
			}
			if err := s.awaitSettings(ctx, generation); err != nil {
				return err
			}
			return env.done("The cluster runs the settings in %s.", args[0])
		}),
	}
	addNoWaitFlag(set, &noWait)
	return group("config", "Read and change the cluster's settings", set, &cobra.Command{
		Use: "get", Short: "Print the cluster's settings as a cluster file, with passwords hidden", Args: arguments(0, 0),
		RunE: env.withSession(queryTimeout, func(ctx context.Context, s *session, _ []string) error {
			cluster, err := s.cluster(ctx)
			if err != nil {
				return err
			}
			if rollout := cluster.GetRollout(); rollout != nil {
				env.warnf("not every node runs these settings yet: %s", describeRollout(rollout))
			}
			return env.showSettings(cluster.GetSettings())
		}),
	})
}

func (s *session) storeSettings(ctx context.Context, path string) (generation uint64, err error) {
	settings, err := config.Load(path)
	if err != nil {
		return 0, err
	}
	ctx, cancel := s.env.limit(ctx, queryTimeout)
	defer cancel()
	cluster, err := s.cluster(ctx)
	if err != nil {
		return 0, err
	}
	// `local up` fills these in, and the file that made a cluster must also fit it later.
	if settings.GetName() == config.Default().GetName() {
		settings.Name = cluster.GetSettings().GetName()
	}
	if settings.GetApi().GetAddress() == "" {
		settings.Api.Address = cluster.GetSettings().GetApi().GetAddress()
	}
	if hasUnknown(cluster.GetSettings().ProtoReflect()) {
		return 0, errors.New("the cluster has settings that this metroctl does not know, and would erase: use the metroctl of the cluster's release")
	}
	reply, err := call(ctx, s, s.api.UpdateSettings, &pb.UpdateSettingsRequest{Settings: settings})
	// `local up` fills in a pool too, but to have none is a fair wish.
	if pools := cluster.GetSettings().GetLoadBalancer().GetPools(); err == nil && len(pools) > 0 && len(settings.GetLoadBalancer().GetPools()) == 0 {
		s.env.warnf("the file has no loadBalancer.pools, so new Services get no address from %s any more", strings.Join(pools, ", "))
	}
	return reply.GetSettingsGeneration(), err
}

// hasUnknown reports whether a later release has put a field anywhere in m.
func hasUnknown(m protoreflect.Message) (found bool) {
	_ = protorange.Range(m, func(values protopath.Values) error { // It fails only if this does.
		found = found || values.Index(-1).Step.Kind() == protopath.UnknownAccessStep
		return nil
	})
	return found
}

func (s *session) awaitSettings(ctx context.Context, generation uint64) error {
	err := s.await(ctx, "the nodes to take the settings", func(ctx context.Context) error {
		cluster, err := s.api.GetCluster(ctx, &pb.GetClusterRequest{})
		switch rollout := cluster.GetRollout(); {
		case err != nil:
			return err
		case cluster.GetSettingsGeneration() != generation:
			return errors.New("other settings have been set meanwhile; see `metroctl cluster config get`")
		case rollout.GetFailure() != "":
			return fmt.Errorf("%s\nNo further node gets these settings while it is unhealthy. To undo them, set the old file again", describeRollout(rollout))
		case rollout != nil:
			return notYet(describeRollout(rollout))
		}
		return nil
	})
	if err != nil {
		return err
	}
	nodes, err := s.nodes(ctx)
	for _, node := range nodes {
		if node.GetState() == pb.NodeState_NODE_STATE_UP && node.GetStatus().GetSettings().GetGeneration() < generation {
			s.env.warnf("%s is silent, and will take the settings when it returns", node.GetName())
		}
	}
	return err
}

func describeRollout(r *pb.Rollout) string {
	done := fmt.Sprintf("%d of %d nodes done", r.GetNodesDone(), r.GetNodesTotal())
	switch {
	case r.GetFailure() != "":
		return fmt.Sprintf("stopped at %s, with %s: %s", r.GetNode(), done, r.GetFailure())
	case r.GetNode() != "":
		return fmt.Sprintf("at %s, with %s", r.GetNode(), done)
	}
	return done
}
