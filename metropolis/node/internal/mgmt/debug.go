package mgmt

import (
	"bytes"
	"context"
	"io"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/internal/health"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	defaultCPUProfile = 10 * time.Second
	maxCPUProfile     = 5 * time.Minute
	profilePiece      = 256 << 10
)

// debug serves NodeDebug.
type debug struct {
	pb.UnimplementedNodeDebugServer
	node    *Server
	log     *zap.Logger
	kernel  kernel
	tracing sync.Mutex // held for the length of a trace
}

func (d *debug) GetTree(context.Context, *pb.GetTreeRequest) (*pb.GetTreeResponse, error) {
	return &pb.GetTreeResponse{Services: health.ToProto(d.node.Tree.Snapshot())}, nil
}

func (*debug) GetProfile(req *pb.GetProfileRequest, stream pb.NodeDebug_GetProfileServer) error {
	var profile bytes.Buffer
	var err error
	if req.GetName() == "cpu" {
		err = profileCPU(stream.Context(), req, &profile)
	} else {
		err = profileNamed(req.GetName(), &profile)
	}
	if err != nil {
		return err
	}
	for piece := range slices.Chunk(profile.Bytes(), profilePiece) {
		if err := stream.Send(&pb.GetProfileResponse{Data: piece}); err != nil {
			return err
		}
	}
	return nil
}

func profileCPU(ctx context.Context, req *pb.GetProfileRequest, w io.Writer) error {
	duration := defaultCPUProfile
	if req.GetDuration() != nil {
		duration = req.GetDuration().AsDuration()
	}
	if duration <= 0 || duration > maxCPUProfile {
		return status.Errorf(codes.InvalidArgument, "a CPU profile takes more than 0s and at most %v, not %v", maxCPUProfile, duration)
	}
	if err := pprof.StartCPUProfile(w); err != nil {
		return status.Error(codes.FailedPrecondition, "another CPU profile is being taken")
	}
	defer pprof.StopCPUProfile()
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

func profileNamed(name string, w io.Writer) error {
	if profile := pprof.Lookup(name); profile != nil {
		runtime.GC() // A profile of the heap is as of the last collection, which may be minutes old.
		return profile.WriteTo(w, 0)
	}
	names := []string{"cpu"}
	for _, profile := range pprof.Profiles() {
		names = append(names, profile.Name())
	}
	return status.Errorf(codes.InvalidArgument, "there is no profile %.100q: choose from %s", name, strings.Join(names, ", "))
}
