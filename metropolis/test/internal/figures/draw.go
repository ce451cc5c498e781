package figures

import (
	"bytes"
	"fmt"
	"html/template"
	"strings"
)

// Table lists the figures in Markdown.
func Table(figures []*Figure) string {
	var table strings.Builder
	table.WriteString("| Measure | Metropolis | Baseline | Ratio |\n|---|---|---|---|\n")
	for _, f := range figures {
		var baseline, ratio string
		if len(f.Baseline) > 0 {
			baseline, ratio = fmt.Sprintf("%s: %v", f.Against, f.Baseline), fmt.Sprintf("%.2f", f.Ratio())
		}
		fmt.Fprintf(&table, "| %s, in %s | %v | %s | %s |\n", f.Name, f.Unit, f.Ours, baseline, ratio)
	}
	return table.String()
}

// In pixels.
const rowHeight, barWidth = 58, 380

type bar struct {
	Y, Width      int
	Label, Colour string
}

type row struct {
	Y     int
	Title string
	Bars  []bar
}

var chart = template.Must(template.New("").Parse(
	`<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{{.Height}}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
{{range .Rows}}<g transform="translate(16 {{.Y}})"><text font-weight="bold">{{.Title}}</text>
{{range .Bars}}<g transform="translate(0 {{.Y}})"><rect width="{{.Width}}" height="12" fill="{{.Colour}}"/><text x="{{.Width}}" dx="6" y="10">{{.Label}}</text></g>
{{end}}</g>
{{end}}</svg>
`))

// Chart draws the medians of the figures that have a baseline, each pair to a scale of its own.
func Chart(figures []*Figure) ([]byte, error) {
	var rows []row
	for _, f := range figures {
		if len(f.Baseline) == 0 {
			continue
		}
		ours, theirs := f.Ours.Median(), f.Baseline.Median()
		scale, better := barWidth/max(ours, theirs), "less"
		if f.MoreIsBetter {
			better = "more"
		}
		rows = append(rows, row{24 + len(rows)*rowHeight, fmt.Sprintf("%s (%s; %s is better)", f.Name, f.Unit, better), []bar{
			{6, int(ours * scale), round(ours) + " Metropolis", "#2a6fdb"},
			{21, int(theirs * scale), round(theirs) + " " + f.Against, "#a8adb5"},
		}})
	}
	var svg bytes.Buffer
	err := chart.Execute(&svg, map[string]any{"Height": 12 + len(rows)*rowHeight, "Rows": rows})
	return svg.Bytes(), err
}
