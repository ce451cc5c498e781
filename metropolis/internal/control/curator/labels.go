package curator

import (
	"context"
	"maps"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/validation"

	"metropolis.local/metropolis/internal/control/curator/store"
	pb "metropolis.local/proto/metropolis/v1"
)

const maxLabels = 64

func (s *server) UpdateNodeLabels(ctx context.Context, request *pb.UpdateNodeLabelsRequest) (*pb.UpdateNodeLabelsResponse, error) {
	for key, value := range request.GetSet() {
		if err := checkLabel(key, value); err != nil {
			return nil, err
		}
	}
	var response pb.UpdateNodeLabelsResponse
	return &response, s.store.Edit(ctx, func(r *store.Records, b *store.Batch) error {
		node, err := r.Select(request.GetNode())
		if err != nil {
			return err
		}
		labels := map[string]string{}
		maps.Copy(labels, node.GetLabels())
		for _, key := range request.GetRemove() {
			delete(labels, key)
		}
		maps.Copy(labels, request.GetSet())
		if len(labels) > maxLabels {
			return status.Errorf(codes.InvalidArgument, "%s would have %d labels, and the limit is %d", node.GetName(), len(labels), maxLabels)
		}
		if !maps.Equal(labels, node.GetLabels()) {
			node.Labels = labels
			b.PutNode(node)
		}
		response.Node = r.Describe(node)
		return nil
	})
}

// checkLabel refuses here what Kubernetes would refuse later, where no one would be told.
func checkLabel(key, value string) error {
	if problems := validation.IsQualifiedName(key); len(problems) > 0 {
		return status.Errorf(codes.InvalidArgument, "%.80q cannot be a label's key: %s", key, problems[0])
	}
	if problems := validation.IsValidLabelValue(value); len(problems) > 0 {
		return status.Errorf(codes.InvalidArgument, "%.80q cannot be a label's value: %s", value, problems[0])
	}
	if strings.HasPrefix(key, "metropolis.local/") || strings.HasPrefix(key, "kubernetes.io/") {
		return status.Errorf(codes.InvalidArgument, "the label %q is the node's own to set", key)
	}
	return nil
}
