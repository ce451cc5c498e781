package cli

import (
	"fmt"
	"strings"
	"testing"

	pb "metropolis.local/proto/metropolis/v1"
)

func TestARepairStaysWithinTheSmallestPartition(t *testing.T) {
	const mib, room = 1 << 20, 1000
	for name, c := range map[string]struct {
		size, setting, chosen int64
		want                  string
	}{
		"the setting doubles":                  {250, 256, 0, "512 512"},
		"as far as it can":                     {700, 750, 0, "1000 1000"},
		"the default never fitted":             {100, 4096, 0, "4096 1000"},
		"it is full, and the headroom is lent": {990, 4096, 0, "4096 1200"},
		"the headroom is full too":             {1190, 4096, 0, "small has room for no more"},
		"too little is":                        {250, 256, 300, "allow more with --quota"},
	} {
		members := []*pb.MemberUpkeep{
			{Name: "large", SizeBytes: c.size * mib, MaxQuotaBytes: 8 * room * mib}, {Name: "off", Off: true},
			{Name: "small", SizeBytes: c.size * mib, MaxQuotaBytes: room * mib},
		}
		quota, running, err := planQuota(members, c.setting*mib, c.chosen*mib)
		if got := fmt.Sprint(quota/mib, running/mib, err); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
