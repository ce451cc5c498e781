package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/drain"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// forcedDrainTimeout is how long pods get to stop under --force.
	forcedDrainTimeout = 10 * time.Second
	// courtesyTimeout bounds work in Kubernetes without which a command can still succeed.
	courtesyTimeout = 3 * time.Second
)

// drainThen empties a worker and then calls commit. If either fails, it lifts its cordon again.
func (s *session) drainThen(ctx context.Context, node *pb.Node, force bool, commit func() error) error {
	d := &drain.Drain{Node: node.GetName(), Force: force, Dead: dead(node), Warn: func(text string) { s.env.warnf("%s", text) }}
	var err error
	if force || d.Dead {
		if err := s.drainBriefly(ctx, d); err != nil {
			s.env.warnf("going ahead, though %s is not drained: %s", d.Node, explain(err))
		}
	} else if err = s.drain(ctx, d); err != nil {
		err = fmt.Errorf("%w\nNo role was changed; --force goes ahead without eviction", err)
	}
	if err == nil {
		err = commit()
	}
	if err != nil && d.Started() {
		s.liftCordon(context.WithoutCancel(ctx), node)
	}
	return err
}

func (s *session) drain(ctx context.Context, d *drain.Drain) error {
	return s.awaitKubernetes(ctx, d.Node+" to drain", func(ctx context.Context, kube kubernetes.Interface) error {
		remaining, err := d.Step(ctx, kube)
		if err == nil && remaining != "" {
			return notYet(remaining)
		}
		return err
	})
}

// drainBriefly leaves at least half of the command's time for the change that follows.
func (s *session) drainBriefly(ctx context.Context, d *drain.Drain) error {
	patience := forcedDrainTimeout
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	search, cancel := context.WithTimeout(ctx, courtesyTimeout)
	defer cancel()
	if _, err := s.findAPIServer(search); err != nil {
		return err
	}
	return s.drain(ctx, d)
}

// liftCordon undoes a cordon of ours if it can, and otherwise says how to.
func (s *session) liftCordon(ctx context.Context, node *pb.Node) {
	ctx, cancel := context.WithTimeout(ctx, courtesyTimeout)
	defer cancel()
	err := s.awaitKubernetes(ctx, "Kubernetes", func(ctx context.Context, kube kubernetes.Interface) error {
		return drain.Uncordon(ctx, kube, node.GetName())
	})
	if err != nil && !errors.Is(err, errNoController) {
		s.env.warnf("%s may still be cordoned (%s); `metroctl node add role kw %[1]s` lifts that", node.GetName(), explain(err))
	}
}

// awaitSchedulable undoes a cordon of ours, and waits for the worker's Node to be Ready.
func (s *session) awaitSchedulable(ctx context.Context, node *pb.Node) error {
	name := node.GetName()
	return s.awaitKubernetes(ctx, name+" to be Ready in Kubernetes", func(ctx context.Context, kube kubernetes.Interface) error {
		if err := drain.Uncordon(ctx, kube, name); err != nil {
			return err
		}
		object, err := kubernetesNode(ctx, kube, name)
		if err == nil {
			err = s.nodeReady(ctx, object)
		}
		if err == nil && object.Spec.Unschedulable {
			s.env.warnf("%s stays cordoned, since metroctl did not cordon it; see `metroctl kubectl uncordon %[1]s`", name)
		}
		return err
	})
}
