package curator

import (
	"context"
	"maps"
	"time"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

// maxSharedImages keeps their list within one record of etcd.
const maxSharedImages = 2000

func (s *server) GetSharedImages(context.Context, *pb.GetSharedImagesRequest) (*pb.GetSharedImagesResponse, error) {
	return &pb.GetSharedImagesResponse{Shared: store.Read(s.store, func(r *store.Records) *pb.SharedImages { return r.Images })}, nil
}

func (s *server) UpdateSharedImages(ctx context.Context, request *pb.UpdateSharedImagesRequest) (*pb.UpdateSharedImagesResponse, error) {
	return &pb.UpdateSharedImagesResponse{}, s.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		shared := map[string]*pb.SharedImage{}
		maps.Copy(shared, r.Images.GetImages())
		for _, name := range request.GetRemove() {
			full, err := fullImageName(name)
			if err != nil {
				return err
			}
			delete(shared, full)
		}
		for name, target := range request.GetSet() {
			full, err := fullImageName(name)
			if err != nil {
				return err
			}
			if digest.Digest(target).Validate() != nil {
				return status.Errorf(codes.InvalidArgument, "%.100q is not a digest", target)
			}
			// Workers follow only a later sharing, and this curator's clock may be behind the last one's.
			when := time.Now()
			if last := shared[full].GetShared().AsTime(); !when.After(last) {
				when = last.Add(time.Nanosecond)
			}
			shared[full] = &pb.SharedImage{Digest: target, Shared: timestamppb.New(when)}
		}
		if len(shared) > maxSharedImages {
			return status.Errorf(codes.ResourceExhausted, "%d images would be shared, and the limit is %d: see `metroctl image remove`", len(shared), maxSharedImages)
		}
		if len(request.GetSet()) > 0 || len(shared) != len(r.Images.GetImages()) {
			b.PutImages(&pb.SharedImages{Generation: r.Images.GetGeneration() + 1, Images: shared})
		}
		return nil
	})
}

func fullImageName(name string) (string, error) {
	named, err := reference.ParseDockerRef(name)
	if err != nil {
		return "", status.Errorf(codes.InvalidArgument, "%.200q is not an image's name, such as example.com/app:1", name)
	}
	return named.String(), nil
}
