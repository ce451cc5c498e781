package history

import (
	"cmp"
	"fmt"
	"slices"
)

// Sighting is one response of a watch.
type Sighting struct {
	Stream   int
	Revision int64
	Labels   Labels
}

// InOrder returns an error unless all watches tell one story, and that agrees with the writes.
// A watch may pass over states. Each stream's sightings must be in the order of their arrival.
func InOrder(sightings []Sighting, calls []Call) error {
	latest := map[int]int64{}
	for _, s := range sightings {
		if s.Revision < latest[s.Stream] {
			return fmt.Errorf("stream %d went back from revision %d to %d", s.Stream, latest[s.Stream], s.Revision)
		}
		latest[s.Stream] = s.Revision
	}

	writes := map[string]Call{}
	for _, call := range calls {
		writes[call.Value] = call
	}
	replaced := map[string]bool{}
	var before Sighting
	for _, s := range slices.SortedFunc(slices.Values(sightings), func(a, b Sighting) int { return cmp.Compare(a.Revision, b.Revision) }) {
		for key, value := range s.Labels {
			old := before.Labels[key]
			write, written := writes[value]
			switch {
			case value == old:
				continue
			case s.Revision == before.Revision:
				return fmt.Errorf("two watches differ: %+v and %+v", before, s)
			case value == "" || replaced[value]:
				return fmt.Errorf("label %d went back from %q to %q at revision %d", key, old, value, s.Revision)
			case !written:
				return fmt.Errorf("no one wrote %q, which is in %+v", value, s)
			case old != "" && !write.Failed && write.Ended < writes[old].Began:
				return fmt.Errorf("%q was written before %q, but is shown after it at revision %d", value, old, s.Revision)
			}
			replaced[old] = true
		}
		before = s
	}
	return nil
}
