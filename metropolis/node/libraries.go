package node

import (
	"github.com/go-logr/zapr"
	"go.uber.org/zap"
	"go.uber.org/zap/zapgrpc"
	"google.golang.org/grpc/grpclog"
	"k8s.io/klog/v2"

	"metropolis.local/pkg/logtree"
)

// captureLibraryLogs gives a log path to the libraries that log through a global, and would
// otherwise write over the console.
func captureLibraryLogs(logs *logtree.Tree) {
	klog.SetLogger(zapr.NewLogger(logs.Logger("libraries.kubernetes").WithOptions(zap.IncreaseLevel(zap.InfoLevel))))
	// gRPC warns of each failed dial, which the service that made the call reports too.
	grpclog.SetLoggerV2(zapgrpc.NewLogger(logs.Logger("libraries.grpc").WithOptions(zap.IncreaseLevel(zap.ErrorLevel))))
}
