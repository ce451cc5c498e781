package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// suggest says what may have been meant by name, which m does not allow.
func (d *document) suggest(m mapping, name string) string {
	best, bestDistance := nearest(slices.Sorted(maps.Keys(m)), name)
	parent, misplaced := d.root.parentOf(name)
	switch {
	case bestDistance == 1 || best != "" && !misplaced:
		return fmt.Sprintf("did you mean %q?", best)
	case misplaced && parent == "":
		return fmt.Sprintf("%s belongs at the top level, not indented", name)
	case misplaced:
		return fmt.Sprintf("%s belongs under %s, indented", name, parent)
	}
	return "the keys here are " + m.keys()
}

// nearest returns the first of the closest candidates, if any is within two edits of name.
func nearest(candidates []string, name string) (best string, edits int) {
	edits = 3
	for _, candidate := range candidates {
		if max(len(name)-len(candidate), len(candidate)-len(name)) >= edits {
			continue
		}
		if n := distance(strings.ToLower(name), strings.ToLower(candidate)); n < edits {
			best, edits = candidate, n
		}
	}
	return best, edits
}

// parentOf returns the full name of the mapping within m that allows name.
func (m mapping) parentOf(name string) (string, bool) {
	if m[name] != nil {
		return "", true
	}
	for _, key := range slices.Sorted(maps.Keys(m)) {
		if child, ok := m[key].(mapping); ok {
			if parent, ok := child.parentOf(name); ok {
				return strings.TrimSuffix(key+"."+parent, "."), true
			}
		}
	}
	return "", false
}

// distance counts the insertions, deletions and substitutions that turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
