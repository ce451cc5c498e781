package config

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// The table in the manual is written by hand, for its prose. This holds it to the code.
func TestTheManualListsEveryKeyWithItsDefault(t *testing.T) {
	page, err := os.ReadFile("../../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	var listed []string
	for _, row := range regexp.MustCompile("(?m)^\\| `(.+?)` \\| *(.*?) *\\|").FindAllStringSubmatch(string(page), -1) {
		var section string
		for key := range strings.SplitSeq(row[1], "`, `") {
			if strings.HasPrefix(key, ".") {
				key = section + key
			}
			section, _, _ = strings.Cut(key, ".")
			listed = append(listed, key)
			if value, ok := strings.CutPrefix(row[2], "`"); ok {
				mustParseAs(t, strings.Replace(key, ".", ":\n  ", 1)+": "+strings.TrimSuffix(value, "`"), Default())
			}
		}
	}
	settings := Default()
	addSections(settings)
	accepted := keysOf("", clusterFile(settings))
	slices.Sort(accepted)
	slices.Sort(listed)
	if diff := cmp.Diff(accepted, listed); diff != "" {
		t.Errorf("the keys in the code (-) and in the manual (+) differ:\n%s", diff)
	}
}

func keysOf(path string, s shape) (keys []string) {
	switch s := s.(type) {
	case mapping:
		for key, inner := range s {
			keys = append(keys, keysOf(path+"."+key, inner)...)
		}
		return keys
	case list:
		if item, ok := s().(mapping); ok {
			return keysOf(path+"[]", item)
		}
	}
	return []string{path[1:]}
}
