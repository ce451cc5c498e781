package curator

import (
	"testing"

	"google.golang.org/grpc/codes"

	"metropolis.local/metropolis/internal/config"
	pb "metropolis.local/proto/metropolis/v1"
)

func TestTheQuotaFitsTheSmallestMember(t *testing.T) {
	c := newTended(t)
	c.startUpkeep(c.first)
	const limit = 4 * smallQuota
	check(t, c.first.report(&pb.NodeStatus{MaxEtcdQuotaBytes: limit}))
	tiny := c.enrol("tiny", "kw")
	check(t, tiny.report(&pb.NodeStatus{MaxEtcdQuotaBytes: 4096}))
	refused(t, tiny.change("+cm"), codes.FailedPrecondition, "the state partition of tiny has room for a quota of only")

	set := func(quota int64) error {
		settings := c.status().GetSettings()
		settings.Etcd.QuotaBytes = quota
		return errorOf(c.manage().UpdateSettings(c.ctx, &pb.UpdateSettingsRequest{Settings: settings}))
	}
	refused(t, set(limit+1), codes.FailedPrecondition, "the state partition of first has room for at most 64Mi")
	check(t, set(limit))

	repair := func(quota int64) error {
		return errorOf(c.manage().RepairEtcd(c.ctx, &pb.RepairEtcdRequest{QuotaBytes: quota}))
	}
	refused(t, repair(2*limit), codes.FailedPrecondition, "the state partition of first")
	check(t, repair(config.WithHeadroom(limit)))
}
