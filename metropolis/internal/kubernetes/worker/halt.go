package worker

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"metropolis.local/metropolis/internal/kubernetes/endpoints"
	"metropolis.local/metropolis/internal/network/nft"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/supervisor"
)

const (
	// These bound a pod's grace period when its node goes down. Critical pods stop after the others.
	ordinaryGrace = 2 * time.Minute
	criticalGrace = 30 * time.Second
	// apiTimeout bounds each of the two steps of a halt that need the API.
	apiTimeout = 10 * time.Second
	// HaltTimeout is time enough for Run to return once Halting is set.
	HaltTimeout = ordinaryGrace + criticalGrace + 3*apiTimeout

	haltTable = "metropolis-halt"
)

// halt takes the worker out of the way of traffic, and then stops its pods.
//
// The kubelet stops them, with their hooks and in its own order. It would also report them as ended for
// good, and as ready until then, so it is cut off from the API first. A pod that is not deleted here
// therefore starts again in the next boot.
func (w *Worker) halt(ctx context.Context, s *session, containerd *supervisor.Child) error {
	stopAll(s.attracting...)
	if err := cutKubeletOff(ctx); err != nil {
		return fmt.Errorf("cutting the kubelet off from the API: %w", err)
	}
	left := w.whileLeaving(ctx, s, "taking pods out of their Services", endpoints.Departure.Begin)

	supervisor.WaitingFor(ctx, "pods to stop")
	deadline := time.Now().Add(ordinaryGrace + criticalGrace)
	stopping, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	if err := s.logind.Shutdown(stopping); err != nil {
		supervisor.Log(ctx).Warn("the kubelet has not stopped the pods, so they get only a signal", zap.Error(err))
	}
	stopAll(s.kubeProxy, s.kubelet)
	if err := containerd.Ready(ctx); err != nil {
		return err
	}
	// What a kubelet that does not run, or has not heard from the API, has left.
	if err := stopPods(ctx, min(ordinaryGrace, max(0, time.Until(deadline)))); err != nil {
		return err
	}
	if left {
		w.whileLeaving(ctx, s, "removing the pods that were deleted", endpoints.Departure.Finish)
	}
	return nil
}

// whileLeaving reports whether a step succeeded. The node goes down whether or not the API helps.
func (w *Worker) whileLeaving(ctx context.Context, s *session, what string, step func(endpoints.Departure, context.Context) error) bool {
	api, reached := s.api.Lookup()
	if !reached {
		return false
	}
	supervisor.Note(ctx, what)
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	err := step(endpoints.Departure{Node: w.Name, Reader: api.Agent, Kubelet: api.Kubelet}, ctx)
	if err != nil {
		supervisor.Log(ctx).Warn("going down without "+what, zap.Error(err))
	}
	return err == nil
}

// cutKubeletOff resets its connections, so that none of its work waits for an answer.
func cutKubeletOff(ctx context.Context) error {
	return nft.Replace(ctx, haltTable, fmt.Sprintf(`chain kubelet {
		type filter hook output priority filter
		ip daddr %s tcp dport %d reject with tcp reset
	}`, kubeletAPIHost, ports.APIProxy))
}
