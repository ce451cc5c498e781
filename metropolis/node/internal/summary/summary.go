// Package summary tells whoever stands at a machine what its node is, and what it is waiting for.
//
// The serial console gets one line whenever that changes, and the screen always shows the latest.
// Neither reads input. No text, wherever it came from, can drive the terminal or forge a line.
package summary

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"metropolis.local/metropolis/client/verdict"
	"metropolis.local/pkg/supervisor"
)

const (
	// Prefix begins each line on the serial console.
	Prefix = "summary:"

	// A tree is polled, which also hides the states that pass at once.
	pollInterval = time.Second
	maxItems     = 5
	maxItemRunes = 300
)

// Summary is a node at one moment. What is not known yet is empty.
type Summary struct {
	Name, ID, Version string
	// Endpoint is the node's address, and Addresses describes those of all its links.
	Endpoint  string
	Addresses []string
	Gateway   string
	Cluster   string
	Roles     []string
	Health    string
	// Waiting and Errors are sentences.
	Waiting, Errors []string
}

// Assess fills in Waiting and Errors, and Health unless that is set.
func (s *Summary) Assess(services verdict.Verdict) {
	overall := "healthy"
	for i, service := range services {
		down := !service.Up() && service.State != verdict.StateStopping
		// A parent that is starting mostly waits for a child, which says more.
		leaf := service.Path != "" && (i+1 == len(services) || !services[i+1].Within(service.Path))
		switch {
		case service.Condition == verdict.Unready:
			s.Errors = append(s.Errors, service.Path+": "+service.Note)
		case service.Condition == verdict.CrashLooping, down && service.LastError != "":
			s.Errors = append(s.Errors, service.Path+": "+service.LastError)
		case down:
			overall = "starting"
			if leaf && service.WaitingFor == "" {
				s.Waiting = append(s.Waiting, service.Path)
			}
		}
		if service.WaitingFor != "" {
			s.Waiting = append(s.Waiting, service.WaitingFor)
		}
	}
	if len(s.Errors) > 0 {
		overall = "degraded"
	}
	s.Health = cmp.Or(s.Health, overall)
}

type field struct {
	key   string
	items []string
}

func (s Summary) fields() []field {
	return []field{
		{"name", []string{s.Name}},
		{"id", []string{s.ID}},
		{"version", []string{s.Version}},
		{"endpoint", []string{s.Endpoint}},
		{"addresses", s.Addresses},
		{"gateway", []string{s.Gateway}},
		{"cluster", []string{s.Cluster}},
		{"roles", []string{strings.Join(s.Roles, ",")}},
		{"health", []string{s.Health}},
		{"waiting", s.Waiting},
		{"errors", s.Errors},
	}
}

// shown returns the items as bounded ASCII, which any console can print.
func (f field) shown() (items []string) {
	for _, item := range f.items {
		item = strings.Map(func(r rune) rune {
			if r < ' ' || r > '~' {
				return '?'
			}
			return r
		}, fmt.Sprintf("%.*s", maxItemRunes, item))
		if item != "" && !slices.Contains(items, item) {
			items = append(items, item)
		}
	}
	if len(items) > maxItems {
		return append(items[:maxItems], fmt.Sprintf("and %d more", len(items)-maxItems))
	}
	return items
}

// Line returns the summary as key=value pairs, without those that are empty.
func (s Summary) Line() string {
	line := Prefix
	for _, f := range s.fields() {
		value := strings.Join(f.shown(), "; ")
		if strings.ContainsAny(value, ` "=\`) {
			value = strconv.Quote(value)
		}
		if value != "" {
			line += " " + f.key + "=" + value
		}
	}
	return line
}

// Serial returns the service that writes a line to console whenever the summary changes.
func Serial(console io.Writer, summarize func() Summary) supervisor.Service {
	return func(ctx context.Context) error {
		var last string
		return poll(ctx, func() {
			if line := summarize().Line(); line != last {
				_, _ = fmt.Fprintln(console, line) // A console that fails is no reason to disturb the node.
				last = line
			}
		})
	}
}

func poll(ctx context.Context, show func()) error {
	supervisor.Healthy(ctx)
	for tick := time.Tick(pollInterval); ; {
		show()
		select {
		case <-tick:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
