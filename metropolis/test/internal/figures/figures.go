// Package figures keeps what the benchmarks have measured, and draws it as a table and a chart.
package figures

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
)

// Samples are the results of the runs of one measure.
type Samples []float64

// Median is the middle sample, or the mean of the middle two.
func (s Samples) Median() float64 {
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

// String gives the median and the range.
func (s Samples) String() string {
	return fmt.Sprintf("%s (%s to %s)", round(s.Median()), round(slices.Min(s)), round(slices.Max(s)))
}

// round keeps three digits, and all those before the point.
func round(n float64) string {
	if n >= 100 {
		return strconv.FormatFloat(n, 'f', 0, 64)
	}
	return strconv.FormatFloat(n, 'g', 3, 64)
}

// Figure is one measure, beside its baseline from the same runs if it has one.
type Figure struct {
	Name, Unit string
	// Against names the baseline.
	Against        string
	Ours, Baseline Samples
	// MoreIsBetter holds for rates.
	MoreIsBetter bool
}

// Add records one run of ours, or of the baseline.
func (f *Figure) Add(ours bool, sample float64) {
	if ours {
		f.Ours = append(f.Ours, sample)
	} else {
		f.Baseline = append(f.Baseline, sample)
	}
}

// Ratio is our median over the baseline's.
func (f *Figure) Ratio() float64 { return f.Ours.Median() / f.Baseline.Median() }

// Save adds figures to those in dir, in place of any of the same names, and draws them all again.
func Save(dir string, fresh ...*Figure) error {
	path := filepath.Join(dir, "figures.json")
	var all []*Figure
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, &all)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read %s: %w", path, err)
	}
	for _, f := range fresh {
		if i := slices.IndexFunc(all, func(old *Figure) bool { return old.Name == f.Name }); i >= 0 {
			all[i] = f
		} else {
			all = append(all, f)
		}
	}
	if data, err = json.MarshalIndent(all, "", "\t"); err != nil {
		return err
	}
	chart, err := Chart(all)
	if err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(path, data, 0o644),
		os.WriteFile(filepath.Join(dir, "table.md"), []byte(Table(all)), 0o644),
		os.WriteFile(filepath.Join(dir, "chart.svg"), chart, 0o644),
	)
}
