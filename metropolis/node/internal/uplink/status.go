package uplink

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/trust/rpc"
	"metropolis.local/metropolis/internal/version"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// Report is the service that tells the curators that this node lives, and what it runs.
func (u *Uplink) Report(ctx context.Context) error {
	supervisor.Start(ctx, "heartbeat", u.UntilDeleted(u.heartbeat))
	supervisor.Start(ctx, "report", u.UntilDeleted(u.report))
	return supervisor.Wait(ctx)
}

// Status returns the node's status as it is now.
func (u *Uplink) Status() *pb.NodeStatus {
	return &pb.NodeStatus{
		ExternalAddress:    u.address.Get().Addr().String(),
		Version:            version.String(),
		Running:            u.Running.Get(),
		Failing:            u.Failing.Get(),
		WireguardPublicKey: u.wireGuardKey,
		BootId:             u.bootID,
		Settings:           u.Applied.Get(),
		Release:            version.Running(),
		Slot:               u.Slot.Get(),
		MaxEtcdQuotaBytes:  u.MaxEtcdQuota,
		KnowsOperations:    true,
		ProbesHolders:      true,
	}
}

// report compares the status with the stored one, which the watch brings back. So it needs no
// memory of what it sent, and mends a report that was lost or that an older one overtook.
func (u *Uplink) report(ctx context.Context) error {
	supervisor.Healthy(ctx)
	for {
		moved, ran, applied, tried, heard := u.address.Changed(), u.Running.Changed(), u.Applied.Changed(), u.Slot.Changed(), u.Assignment.Changed()
		failed := u.Failing.Changed()
		if status := u.Status(); !proto.Equal(status, u.Assignment.Get().GetWatched().GetNode().GetStatus()) {
			if _, err := u.Curator.UpdateStatus(ctx, &pb.UpdateStatusRequest{Status: status}); err != nil {
				return fmt.Errorf("report the status: %w", err)
			}
		}
		select {
		case <-moved:
		case <-ran:
		case <-failed:
		case <-applied:
		case <-tried:
		case <-heard:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// LostCurators reports whether the last heartbeats have gone unanswered.
func (u *Uplink) LostCurators() bool {
	return time.Since(u.answered.Get()) > 2*rpc.HeartbeatInterval
}

func (u *Uplink) heartbeat(ctx context.Context) error {
	stream, err := u.Curator.Heartbeat(ctx)
	if err != nil {
		return err
	}
	for tick := time.Tick(rpc.HeartbeatInterval); ; {
		_ = stream.Send(&pb.HeartbeatRequest{}) // If that failed, Recv says why.
		if _, err := stream.Recv(); err != nil {
			return err
		}
		u.answered.Set(time.Now())
		supervisor.Healthy(ctx)
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
