package config

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
)

const referenceHead = "# Settings reference\n\n" +
	"`make generate` writes this from the code that reads the cluster file. " +
	"[The guide](../settings.md) has an example, the units, and how to change a running cluster.\n\n" +
	"| Key | Default | Meaning |\n|---|---|---|\n"

// Reference returns docs/reference/settings.md: each key that Parse accepts, with its default and its meaning.
func Reference() (string, error) {
	s := Default()
	file, err := Render(s)
	if err != nil {
		return "", err
	}
	var defaults any
	if err := yaml.Unmarshal(file, &defaults); err != nil {
		return "", err
	}
	addSections(s)
	var rows strings.Builder
	if err := writeRows(&rows, "", clusterFile(s), defaults); err != nil {
		return "", err
	}
	return referenceHead + rows.String(), nil
}

// writeRows writes a row for each setting at or beneath key, where an empty file has value.
func writeRows(rows *strings.Builder, key string, s shape, value any) error {
	switch s := s.(type) {
	case mapping:
		values, _ := value.(map[string]any)
		for _, name := range slices.Sorted(maps.Keys(s)) {
			if err := writeRows(rows, strings.TrimPrefix(key+"."+name, "."), s[name], values[name]); err != nil {
				return err
			}
		}
	case list:
		return writeRows(rows, key+"[]", s(), nil)
	case setting:
		shown := fmt.Sprintf("`%v`", value)
		if value == nil || shown == "``" || shown == "`[]`" {
			shown = "none"
		}
		fmt.Fprintf(rows, "| `%s` | %s | %s |\n", key, shown, s.meaning)
	default:
		return fmt.Errorf("%s has no meaning for the reference; make it a setting", key)
	}
	return nil
}

// between says which values checkBetween allows.
func between[T any](least, most T, format func(T) string) string {
	return fmt.Sprintf("from `%s` to `%s`", format(least), format(most))
}
