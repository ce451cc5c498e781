//go:build linux

package gcpace

import (
	"slices"
	"testing"
)

func TestCalmIsUnbroken(t *testing.T) {
	for _, c := range []struct {
		name string
		busy []int
		want int
	}{
		{"never busy", nil, calmSeconds},
		{"busy at first", []int{1, 2, 3}, 3 + calmSeconds},
		{"busy at the last moment", []int{calmSeconds}, 2 * calmSeconds},
		{"busy past the limit", []int{10, 20, 30, 40, 50}, 45},
	} {
		second := 0
		load(func() bool {
			second++
			return slices.Contains(c.busy, second)
		}).awaitCalm(45)
		if second != c.want {
			t.Errorf("%s: waited for %d seconds, want %d", c.name, second, c.want)
		}
	}
}
