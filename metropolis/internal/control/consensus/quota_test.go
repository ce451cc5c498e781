package consensus

import "testing"

func TestChooseQuota(t *testing.T) {
	const limit = 1000
	for name, c := range map[string]struct {
		setting, size, raised int64
		granted               *int64
		quota, excess         int64
	}{
		"a setting that fits":                  {setting: 500, granted: new(int64(0)), quota: 500},
		"a setting that does not":              {setting: 4000, granted: new(int64(0)), quota: limit},
		"a full member restarts":               {setting: 4000, size: 1005, granted: new(int64(0)), quota: limit},
		"a small database is updated":          {setting: 4000, size: 100, quota: limit},
		"a large one is":                       {setting: 4000, size: 2000, quota: 2400, excess: 2400},
		"one near its setting is":              {setting: 2100, size: 2000, quota: 2100, excess: 2400},
		"it fills its headroom, and restarts":  {setting: 4000, size: 2400, granted: new(int64(2400)), quota: 2400, excess: 2400},
		"it has shrunk":                        {setting: 4000, size: 700, granted: new(int64(2400)), quota: limit},
		"a repair comes before its setting":    {setting: 100, size: 100, raised: 200, granted: new(int64(0)), quota: 200},
		"a repair lends the headroom":          {setting: 4000, size: limit, raised: 1200, granted: new(int64(0)), quota: 1200, excess: 1200},
		"a restart does not take the headroom": {setting: 4000, size: 1100, granted: new(int64(1200)), quota: 1200, excess: 1200},
	} {
		if quota, excess := chooseQuota(c.setting, limit, c.size, c.raised, c.granted); quota != c.quota || excess != c.excess {
			t.Errorf("%s: got %d and an excess of %d, want %d and %d", name, quota, excess, c.quota, c.excess)
		}
	}
}
