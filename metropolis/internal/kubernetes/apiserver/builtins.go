package apiserver

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"k8s.io/apiserver/pkg/server"
	"k8s.io/client-go/informers"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	"metropolis.local/metropolis/internal/kubernetes/builtin/all"
	pb "metropolis.local/proto/metropolis/v1"
)

const builtinsVariable = "METROPOLIS_BUILTINS"

// Env returns the variable that tells an apiserver which built-ins to serve.
func Env(switches *pb.ClusterSettings_Builtins) string {
	var names []string
	for _, b := range all.Builtins() {
		if b.APIServer != nil && !b.Off(switches) {
			names = append(names, b.Name)
		}
	}
	return builtinsVariable + "=" + strings.Join(names, ",")
}

func addBuiltins(aggregator *server.GenericAPIServer, caches informers.SharedInformerFactory) error {
	kubernetes, ok := aggregator.NextDelegate().(*server.GenericAPIServer)
	if !ok {
		return errors.New("the aggregator has no server behind it")
	}
	for _, b := range all.Builtins() {
		if slices.Contains(strings.Split(os.Getenv(builtinsVariable), ","), b.Name) {
			if err := b.APIServer(builtin.APIServer{Server: kubernetes, Informers: caches}); err != nil {
				return fmt.Errorf("adding the built-in %s: %w", b.Name, err)
			}
		}
	}
	return nil
}
