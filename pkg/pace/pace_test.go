//go:build linux

package pace

import (
	"testing"
	"time"
)

func TestCalmIsUnbroken(t *testing.T) {
	for _, c := range []struct {
		name         string
		milliseconds map[int]int // of computing, by second
		want         int
	}{
		{"never busy", nil, calmSeconds},
		{"busy at first", map[int]int{1: 900, 2: 900, 3: 900}, 3 + calmSeconds},
		{"busy at the last moment", map[int]int{calmSeconds: 900}, 2 * calmSeconds},
		{"busy past the limit", map[int]int{10: 900, 20: 900, 30: 900, 40: 900, 50: 900}, 45},
		{"one collection", map[int]int{5: 250, 6: 50}, calmSeconds},
		{"steady work", map[int]int{5: 150, 6: 150}, 6 + calmSeconds},
	} {
		second := 0
		l := load{next: func() time.Duration {
			second++
			return time.Duration(c.milliseconds[second]) * time.Millisecond
		}}
		if l.awaitCalm(45); second != c.want {
			t.Errorf("%s: waited for %d seconds, want %d", c.name, second, c.want)
		}
	}
}
