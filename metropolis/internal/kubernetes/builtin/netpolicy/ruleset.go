package netpolicy

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// admittedSet records the admitted links for the next run. No rule reads it.
const admittedSet = "admitted"

// A ruleset is the content of the table. The zero value stands for one that is not known.
type ruleset struct {
	admitted []string // quoted names of links
	chains   map[string][]string
}

// script returns the nft script that turns the rules before into r, or "" if they are the same.
//
// The chains stay hooked, and rules carry their own sets, so in each direction a packet meets either
// the old rules or the new ones.
func (r ruleset) script(before ruleset) string {
	var flush, block strings.Builder
	if before.chains == nil {
		fmt.Fprintf(&flush, "flush table ip %s; ", Table)
	}
	if before.chains == nil || !slices.Equal(r.admitted, before.admitted) {
		fmt.Fprintf(&flush, "add set ip %[1]s %[2]s { type ifname; }; flush set ip %[1]s %[2]s; ", Table, admittedSet)
		if len(r.admitted) > 0 {
			fmt.Fprintf(&block, "set %s { type ifname; elements = %s; }\n", admittedSet, set(r.admitted))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(before.chains)) {
		if !slices.Equal(r.chains[name], before.chains[name]) {
			fmt.Fprintf(&flush, "flush chain ip %s %s; ", Table, name)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.chains)) {
		if !slices.Equal(r.chains[name], before.chains[name]) {
			fmt.Fprintf(&block, "chain %s {\n%s\n}\n", name, strings.Join(r.chains[name], "\n"))
		}
	}
	if flush.Len()+block.Len() == 0 {
		return ""
	}
	// The block opens on the first line, so that a script cut short does not parse.
	return fmt.Sprintf("add table ip %[1]s; %[2]stable ip %[1]s {\n%[3]s}\n", Table, &flush, &block)
}
