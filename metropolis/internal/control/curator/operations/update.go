package operations

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"metropolis.local/metropolis/internal/control/curator/store"
	"metropolis.local/metropolis/internal/system/bundle"
	pb "metropolis.local/proto/metropolis/v1"
)

// StartUpdate checks that the cluster can take a bundle now. Unless this is a dry run, it stores the update.
func (e *Engine) StartUpdate(ctx context.Context, manifest *bundle.Manifest, batchSize uint32, dryRun bool) (*pb.StartUpdateResponse, error) {
	var response pb.StartUpdateResponse
	o := e.observe(ctx)
	return &response, e.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		update, err := newUpdate(r, manifest, batchSize, o)
		if err != nil {
			return status.Error(codes.FailedPrecondition, err.Error())
		}
		if response.Update, response.Plan = update, describePlan(r, update, o.health); !dryRun && update != r.Update {
			b.PutUpdate(update)
		}
		return nil
	})
}

// DescribeUpdate returns the latest update, if there is one, and what it has left to do.
func (e *Engine) DescribeUpdate() *pb.GetUpdateResponse {
	return store.Read(e.store, func(r *store.Records) *pb.GetUpdateResponse {
		if r.Update == nil {
			return &pb.GetUpdateResponse{}
		}
		return &pb.GetUpdateResponse{Update: r.Update, Plan: describePlan(r, r.Update, e.liveness.Health)}
	})
}

// SetUpdateState pauses, resumes or aborts the update.
func (e *Engine) SetUpdateState(ctx context.Context, desired pb.UpdateState) (*pb.SetUpdateStateResponse, error) {
	if desired != pb.UpdateState_UPDATE_STATE_RUNNING && desired != pb.UpdateState_UPDATE_STATE_PAUSED && desired != pb.UpdateState_UPDATE_STATE_ABORTED {
		return nil, status.Error(codes.InvalidArgument, "an update can only be resumed, paused or aborted")
	}
	var response pb.SetUpdateStateResponse
	return &response, e.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		response.Update = proto.CloneOf(r.Update)
		switch state := r.Update.GetState(); {
		case state == desired, state == pb.UpdateState_UPDATE_STATE_HALTED && desired == pb.UpdateState_UPDATE_STATE_PAUSED:
			return nil
		case !store.UnderWay(r.Update):
			return status.Error(codes.FailedPrecondition, "no update is under way: start one with `metroctl cluster update BUNDLE`")
		case desired == pb.UpdateState_UPDATE_STATE_RUNNING:
			response.Update.Failure = ""
		}
		response.Update.State, response.Update.Waiting = desired, ""
		b.PutUpdate(response.GetUpdate())
		return nil
	})
}
