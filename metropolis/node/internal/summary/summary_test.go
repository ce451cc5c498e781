package summary

import (
	"context"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"metropolis.local/metropolis/internal/health"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

func TestAssess(t *testing.T) {
	root := supervisor.Status{State: supervisor.StateStarting}
	for want, services := range map[string][]supervisor.Status{
		`health=healthy waiting="DHCP on eth1"`: {
			{Path: "machine.network", State: supervisor.StateHealthy, WaitingFor: "DHCP on eth1", LastError: "mended"},
		},
		`health=starting waiting="approval; roles.etcd"`: {
			root,
			{Path: "enrol", State: supervisor.StateStarting, WaitingFor: "approval"},
			{Path: "roles", State: supervisor.StateStarting},
			{Path: "roles.etcd", State: supervisor.StateStarting},
		},
		`health=degraded errors="kubelet: no answer"`: {{Path: "kubelet", State: supervisor.StateUnready, Note: "no answer"}},
		`health=degraded errors="enrol: the \"ticket\" has expired"`: {
			root, {Path: "enrol", State: supervisor.StateBackoff, LastError: `the "ticket" has expired`},
		},
	} {
		var s Summary
		if s.Assess(health.Judge(services, time.Now())); s.Line() != "summary: "+want {
			t.Errorf("got %s, want %s", s.Line(), want)
		}
	}
}

func TestSerialPrintsEachChangeOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var now event.Value[Summary]
		var console strings.Builder
		now.Set(Summary{Name: "a"})
		time.AfterFunc(time.Minute, func() { now.Set(Summary{Name: "a", Endpoint: "192.0.2.5", Roles: []string{"A", "B"}}) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		_ = Serial(&console, now.Get)(ctx)
		if want := "summary: name=a\nsummary: name=a endpoint=192.0.2.5 roles=A,B\n"; console.String() != want {
			t.Errorf("got %q, want %q", console.String(), want)
		}
	})
}

func TestAnyTextFitsAndStaysText(t *testing.T) {
	odd := "\x1b[2J\r\nsummary: é" + strings.Repeat("x", 1000)
	s := Summary{Name: odd, Endpoint: "192.0.2.5", Errors: []string{odd, "1", "2", "3", "4", "5", "6"}}
	if line := s.Line(); !regexp.MustCompile(`^[ -~]{1,1000}$`).MatchString(line) || !strings.Contains(line, "and 2 more") {
		t.Errorf("the line is %q", line)
	}
	text := regexp.MustCompile(`\x1b\[(\?25l|H|K|J|[01]m)`).ReplaceAllString(s.page(80, 25), "")
	if !regexp.MustCompile(`^([ -~]{0,79}\r\n)+[ -~]{0,79}$`).MatchString(text) || strings.Count(text, "\n") >= 25 || !strings.Contains(text, "endpoint   192.0.2.5") {
		t.Errorf("the screen is\n%s", text)
	}
}
