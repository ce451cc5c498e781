package cli

import (
	"context"
	"slices"
	"time"

	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/system/local"
	pb "metropolis.local/proto/metropolis/v1"
)

// awaitCluster waits until the nodes that were booted, at these times, are back in their roles. It does
// so only if no other node is down, because that one may be needed for a quorum.
func (l *localCLI) awaitCluster(ctx context.Context, c *local.Cluster, booted map[string]time.Time) error {
	for _, n := range c.Nodes {
		if status, err := c.Status(n); err != nil || status.State != local.Running || status.Isolated {
			return err
		}
	}
	if !l.hasContext(c) {
		return nil
	}
	s, err := l.connectLocal(c)
	if err != nil {
		return err
	}
	defer s.close()
	ctx, cancel := l.limit(ctx, patience(c))
	defer cancel()
	for _, n := range c.Nodes {
		if boot, ok := booted[n.Name()]; ok && !c.Joining(n) {
			if err := watching(ctx, c, []local.Node{n}, func(ctx context.Context) error { return s.awaitReturn(ctx, n, boot) }); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *session) awaitReturn(ctx context.Context, n local.Node, boot time.Time) error {
	// The node is asked itself: the curators still hold what it reported before it stopped.
	var roles roleSet
	err := s.api.Await(ctx, n.Name()+" to run its roles", func(ctx context.Context) error {
		status, err := s.api.NodeStatus(ctx, client.Location{Name: n.Name(), Address: n.Address.String()})
		if err != nil {
			return client.NotYet(err.Error())
		}
		roles = rolesOf(status.GetNode().GetRoles())
		running := rolesOf(status.GetNode().GetStatus().GetRunning())
		if !roles.has(kubernetesController) && !slices.ContainsFunc(status.GetBackends().GetMembers(), (*pb.Backend).GetApiserver) {
			roles = slices.DeleteFunc(roles, func(r role) bool { return r == kubernetesWorker }) // A kubelet waits for an apiserver.
		}
		for _, r := range roles {
			if !running.has(r) {
				return notYetf("%s has not started; see `metroctl debug tree %s`", r, n.Name())
			}
		}
		return nil
	})
	if err != nil || !roles.has(kubernetesWorker) {
		return err
	}
	return s.awaitKubernetes(ctx, n.Name()+" to be Ready", func(ctx context.Context, kube kubernetes.Interface) error {
		return s.readySince(ctx, kube, n.Name(), boot)
	})
}
