package node

import (
	"context"
	"path/filepath"

	"metropolis.local/metropolis/node/internal/journal"
	"metropolis.local/metropolis/node/internal/shipping"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// shipping is the service that sends the log to each collector in the settings.
func (n *node) shipping(ctx context.Context) error {
	start := func(name string, url func(*pb.ClusterSettings_Logs) string) {
		shipper := &shipping.Shipper{Journal: n.journal, File: filepath.Join(journal.Dir, "shipped-by-"+name)}
		supervisor.Start(ctx, name, supervisor.While(&n.uplink.Assignment, func(a *storedv1.Assignment) (shipping.Route, bool) {
			settings := a.GetWatched().GetSettings()
			route := shipping.Route{URL: url(settings.GetLogs()), CA: settings.GetLogs().GetCa(), Cluster: settings.GetName(), Node: a.GetWatched().GetNode().GetName()}
			return route, route.URL != "" && !a.GetDeleted()
		}, shipper.Run))
	}
	start("syslog", (*pb.ClusterSettings_Logs).GetSyslog)
	start("otlp", (*pb.ClusterSettings_Logs).GetOtlp)
	return supervisor.Wait(ctx)
}
