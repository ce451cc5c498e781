package worker

import (
	"context"
	"errors"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"
)

var errNodeDeleted = errors.New("its Node was deleted, and a kubelet registers only when it starts")

// awaitNodeDeletion returns errNodeDeleted when the Node of this name is deleted.
func awaitNodeDeletion(ctx context.Context, client kubernetes.Interface, name string) error {
	own := cache.NewListWatchFromClient(client.CoreV1().RESTClient(), "nodes", "", fields.OneTermEqualSelector("metadata.name", name))
	_, err := watchtools.UntilWithSync(ctx, own, &corev1.Node{}, nil, func(e watch.Event) (bool, error) { return e.Type == watch.Deleted, nil })
	if err != nil {
		return err
	}
	return errNodeDeleted
}
