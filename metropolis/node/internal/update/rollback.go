package update

import (
	"crypto/rand"
	"errors"
	"fmt"

	"metropolis.local/metropolis/internal/system/machine"
	"metropolis.local/metropolis/internal/version"
	pb "metropolis.local/proto/metropolis/v1"
)

// Rollback boots the idle slot on trial, like any update. It calls going just before it acts.
func (u *Updater) Rollback(dryRun bool, going func()) (*pb.RollbackResponse, error) {
	watched := u.Uplink.Assignment.Get().GetWatched()
	if watched.GetUpdate().GetTurn() != nil || machine.OnTrial() || !u.mu.TryLock() {
		return nil, errors.New("it is in the middle of an update: see `metroctl cluster update status`")
	}
	defer u.mu.Unlock()
	if to := u.Machine.Going.Get(); to != "" {
		return nil, fmt.Errorf("it is already going down, to %s", to)
	}
	previous, err := u.Slots.Previous()
	if err != nil {
		return nil, err
	}
	if err := checkRollback(version.Running(), previous, watched); err != nil {
		return nil, fmt.Errorf("it cannot return to %s: %w", previous.GetVersion(), err)
	}
	response := &pb.RollbackResponse{Release: previous}
	if dryRun {
		return response, nil
	}
	going()
	response.Attempt = rand.Text()
	return response, u.try(response.GetAttempt(), pb.EtcdGuard_ETCD_GUARD_UNSPECIFIED)
}

// checkRollback says why to could not use what the node and its cluster may have stored under from.
func checkRollback(from, to *pb.Release, watched *pb.WatchNodeResponse) error {
	node, cluster := watched.GetNode(), watched.GetSettings().GetKubernetesMinor()
	behind, _ := version.MinorSteps(to.GetKubernetes(), cluster)
	switch {
	case to.GetStorageFormat() < from.GetStorageFormat():
		return fmt.Errorf("that reads stored formats up to %d, and the node has %d", to.GetStorageFormat(), from.GetStorageFormat())
	case node.GetSeat() != nil && version.Minor(to.GetEtcd()) != version.Minor(from.GetEtcd()):
		return fmt.Errorf("its etcd, %s, cannot take over from %s; remove the node's role ConsensusMember first", to.GetEtcd(), from.GetEtcd())
	case node.GetRoles().GetKubernetesController() != nil && behind > 0:
		return fmt.Errorf("the cluster is on Kubernetes %s, and that has %s; remove the node's role KubernetesController first", cluster, to.GetKubernetes())
	}
	return nil
}
