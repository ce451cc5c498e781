package conformance

import (
	"encoding/xml"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
)

// results holds the latest result of each test, by name.
type results map[string]result

type result struct {
	passed       bool
	failedBefore bool
	cause, file  string
}

type junitCase struct {
	Name    string `xml:"name,attr"`
	Status  string `xml:"status,attr"`
	Failure string `xml:"failure"`
	Error   string `xml:"error"`
	Skipped struct {
		Message string `xml:"message,attr"`
	} `xml:"skipped"`
}

// finished is false for a test that was left out or cut short. One that skips itself has failed.
func (c junitCase) finished() bool {
	switch c.Status {
	case "skipped":
		return c.Skipped.Message != "skipped"
	case "timedout":
		return !strings.Contains(c.Failure, "A suite timeout occurred")
	default:
		return c.Status != "interrupted"
	}
}

func readResults(dir string) (results, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	all := results{}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".xml" {
			continue
		}
		file := filepath.Join(dir, entry.Name())
		data, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		var report struct {
			Cases []junitCase `xml:"testsuite>testcase"`
		}
		if err := xml.Unmarshal(data, &report); err != nil {
			return nil, fmt.Errorf("%s is damaged; remove it to run its tests again: %w", file, err)
		}
		for _, c := range report.Cases {
			if name, ok := strings.CutPrefix(c.Name, "[It] "); ok && c.finished() {
				name = strings.TrimSpace(name)
				last, ran := all[name]
				all[name] = result{
					passed: c.Status == "passed", failedBefore: ran && (last.failedBefore || !last.passed),
					cause: fmt.Sprintf("%.1000s", c.Failure+c.Error+c.Skipped.Message), file: file,
				}
			}
		}
	}
	return all, nil
}

// pending returns the tests that have no result, and with retry those that failed too.
func (all results) pending(names []string, retry bool) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		r, ran := all[name]
		return r.passed || ran && !retry
	})
}

func (all results) count(names []string) string {
	var passed, retried, failed, notRun int
	for _, name := range names {
		switch r, ran := all[name]; {
		case !ran:
			notRun++
		case !r.passed:
			failed++
		default:
			passed++
			if r.failedBefore {
				retried++
			}
		}
	}
	return fmt.Sprintf("%d of %d passed (%d on a retry), %d failed, %d not run", passed, len(names), retried, failed, notRun)
}

func TestOnlyAPassCounts(t *testing.T) {
	dir := t.TempDir()
	for file, cases := range map[string]string{
		"junit_1.xml": `
			<testcase name="[It] passes" status="passed"/>
			<testcase name="[It] fails" status="failed"><failure>no</failure></testcase>
			<testcase name="[It] is mended" status="failed"><failure>no</failure></testcase>
			<testcase name="[It] skips itself" status="skipped"><skipped message="skipped - too few nodes"/></testcase>
			<testcase name="[It] hangs" status="timedout"><failure>A spec timeout occurred</failure></testcase>
			<testcase name="[It] is cut short" status="timedout"><failure>A suite timeout occurred</failure></testcase>
			<testcase name="[It] is interrupted" status="interrupted"/>
			<testcase name="[It] is left out" status="skipped"><skipped message="skipped"/></testcase>`,
		"junit_2.xml": `
			<testcase name="[It] passes" status="skipped"><skipped message="skipped"/></testcase>
			<testcase name="[It] is mended" status="passed"/>`,
	} {
		report := "<testsuites><testsuite>" + cases + "</testsuite></testsuites>"
		cluster.Must(t, os.WriteFile(filepath.Join(dir, file), []byte(report), 0o600))
	}
	all, err := readResults(dir)
	cluster.Must(t, err)
	names := []string{"passes", "is mended", "fails", "skips itself", "hangs", "is cut short", "is interrupted", "is left out", "is new"}
	cluster.Must(t, cluster.Contains(all.count(names), "2 of 9 passed (1 on a retry), 3 failed, 4 not run"))
	for retry, want := range map[bool][]string{false: names[5:], true: names[2:]} {
		if got := all.pending(names, retry); !slices.Equal(got, want) {
			t.Errorf("with retry %v, pending are %q, want %q", retry, got, want)
		}
	}
}
