package operations

import (
	"strings"

	pb "metropolis.local/proto/metropolis/v1"
)

// must is for what cannot fail unless the test itself is wrong.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// roles reads words like "cm kw".
func roles(words string) *pb.Roles {
	r := &pb.Roles{}
	if strings.Contains(words, "cm") {
		r.ConsensusMember = &pb.Roles_ConsensusMember{}
	}
	if strings.Contains(words, "kc") {
		r.KubernetesController = &pb.Roles_KubernetesController{}
	}
	if strings.Contains(words, "kw") {
		r.KubernetesWorker = &pb.Roles_KubernetesWorker{}
	}
	return r
}
