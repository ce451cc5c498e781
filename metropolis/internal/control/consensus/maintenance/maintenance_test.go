package maintenance

import (
	"testing"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestNextChore(t *testing.T) {
	const mib, full = 1 << 20, pb.WriteBlock_WRITE_BLOCK_FULL
	now := time.Now()
	for name, c := range map[string]struct {
		size, used, reclaimed int64
		block                 pb.WriteBlock
		asked                 *pb.RepairEtcdRequest
		tired, compacted      bool
		want                  chore
	}{
		"small, and mostly free":           {size: 90, used: 1},
		"large, and mostly used":           {size: 600, used: 400},
		"large, and mostly free":           {size: 600, used: 200, want: defragment},
		"but just defragmented":            {size: 600, used: 200, tired: true},
		"crowded with data or history":     {size: 850, used: 840, want: compact},
		"but just compacted":               {size: 850, used: 840, compacted: true},
		"crowded with free pages":          {size: 850, used: 700, want: defragment},
		"full":                             {size: 999, used: 999, block: full, want: reclaim},
		"full, and nothing has changed":    {size: 999, used: 500, block: full, reclaimed: 7},
		"another is full":                  {size: 500, used: 500, block: full},
		"asked":                            {size: 1, used: 1, asked: &pb.RepairEtcdRequest{Revision: 7}, want: reclaim},
		"asked for what has been done":     {size: 1, used: 1, reclaimed: 7, asked: &pb.RepairEtcdRequest{Revision: 7, QuotaBytes: 1000 * mib}},
		"asked for more room, while tired": {size: 999, block: full, tired: true, asked: &pb.RepairEtcdRequest{QuotaBytes: 2000 * mib}, want: grow},
	} {
		var u Maintainer
		u.asked.Set(c.asked)
		if c.tired {
			u.restUntil = now.Add(time.Second)
		}
		if c.compacted {
			u.compactedAt = now
		}
		self := &pb.MemberUpkeep{
			SizeBytes: c.size * mib, UsedBytes: c.used * mib, QuotaBytes: 1000 * mib, WriteBlock: c.block, Revision: 7, ReclaimedRevision: c.reclaimed,
		}
		if got := u.nextChore(self, now); got != c.want {
			t.Errorf("%s: got chore %d, want %d", name, got, c.want)
		}
	}
}
