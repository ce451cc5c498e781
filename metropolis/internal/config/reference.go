package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/goccy/go-yaml"
)

const referenceHead = "# Settings reference\n\n" +
	"`make generate` writes this from the code that reads the cluster file. " +
	"[The guide](../settings.md) has an example, the units, and how to change a running cluster.\n\n" +
	"| Key | Default | Meaning |\n|---|---|---|\n"

// Reference returns docs/reference/settings.md: each key that Parse accepts, with its default and its meaning.
func Reference() string {
	rows := referenceRows("", clusterFile, spellOut(Default()))
	slices.Sort(rows)
	return referenceHead + strings.Join(rows, "")
}

// referenceRows takes the defaults of the settings in their order, or none for the items of a list.
func referenceRows(prefix string, settings []setting, defaults yaml.MapSlice) (rows []string) {
	for i, s := range settings {
		var value any = ""
		if defaults != nil {
			value = defaults[i].Value
		}
		switch section, single := value.(yaml.MapSlice); {
		case single:
			rows = append(rows, referenceRows(prefix+s.key+".", s.within, section)...)
		case s.within != nil:
			rows = append(rows, referenceRows(prefix+s.key+"[].", s.within, nil)...)
		default:
			shown := fmt.Sprintf("`%v`", value)
			if shown == "``" || shown == "`[]`" {
				shown = "none"
			}
			rows = append(rows, fmt.Sprintf("| `%s` | %s | %s |\n", prefix+s.key, shown, s.meaning))
		}
	}
	return rows
}
