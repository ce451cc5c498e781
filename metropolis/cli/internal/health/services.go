package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	pb "metropolis.local/proto/metropolis/v1"
)

// Some of the supervisor's states.
const (
	starting = "starting"
	healthy  = "healthy"
	idle     = "idle"
	done     = "done"
)

const (
	// A service may be looping once it has failed loopFailures times in loopTime.
	loopFailures = 4
	loopTime     = 10 * time.Minute
	// startTime is how long a service of a running role may take to come back.
	startTime = 3 * time.Minute
)

type role struct {
	name, path string
	in         func(*pb.Roles) bool
}

func roles() []role {
	return []role{
		{"ConsensusMember", "roleserver.consensus", func(r *pb.Roles) bool { return r.GetConsensusMember() != nil }},
		{"KubernetesController", "roleserver.controller", func(r *pb.Roles) bool { return r.GetKubernetesController() != nil }},
		{"KubernetesWorker", "roleserver.worker", func(r *pb.Roles) bool { return r.GetKubernetesWorker() != nil }},
	}
}

func (n *Node) service(path string) *pb.ServiceStatus {
	for _, s := range n.Reply.GetServices() {
		if s.GetPath() == path {
			return s
		}
	}
	return nil
}

// unready returns the services at and beneath path that are on their way up or down, parents first.
func (n *Node) unready(path string) []*pb.ServiceStatus {
	return slices.DeleteFunc(slices.Clone(n.Reply.GetServices()), func(s *pb.ServiceStatus) bool {
		return !strings.HasPrefix(s.GetPath()+".", path+".") || slices.Contains([]string{healthy, idle, done}, s.GetState())
	})
}

// deepest follows the first of services down to the child that it waits for.
func deepest(services []*pb.ServiceStatus) *pb.ServiceStatus {
	s := services[0]
	for _, child := range services {
		if strings.HasPrefix(child.GetPath(), s.GetPath()+".") {
			s = child
		}
	}
	return s
}

func describe(s *pb.ServiceStatus) string {
	text := s.GetPath() + " is " + s.GetState()
	if why := cmp.Or(s.GetNote(), s.GetLastError()); why != "" {
		text += " (" + why + ")"
	}
	return text
}

// holdup says what the service at path is waiting for.
func (n *Node) holdup(path string) string {
	unready := n.unready(path)
	if len(unready) == 0 {
		return "the node has not acted on it"
	}
	top, s := unready[0], deepest(unready)
	if top != s && top.GetNote() != "" {
		return top.GetNote() + "; " + describe(s)
	}
	return describe(s)
}

// loops reports whether a service keeps failing. One that is up again counts until it has lasted
// twice as long as its shortest recent run. So a burst of retries is soon forgotten, and a program
// that crashes every minute is not.
func (n *Node) loops(s *pb.ServiceStatus) bool {
	failures := s.GetFailures()
	if len(failures) < loopFailures || s.GetState() == idle || s.GetState() == done {
		return false
	}
	failures = failures[len(failures)-loopFailures:]
	if n.age(failures[0].AsTime()) > loopTime {
		return false
	}
	shortest := loopTime
	for i, failed := range failures[1:] {
		shortest = min(shortest, failed.AsTime().Sub(failures[i].AsTime()))
	}
	return s.GetState() != healthy || n.age(failures[loopFailures-1].AsTime()) < 2*shortest
}

func judgeServices(n *Node) (findings []Finding) {
	for _, s := range n.Reply.GetServices() {
		if n.loops(s) {
			cause := fmt.Sprintf("%s keeps failing, and has been restarted %d times: %s", cmp.Or(s.GetPath(), "the node's tree"), s.GetRestarts(), s.GetLastError())
			findings = append(findings, n.problem("service", cause, logs(s.GetPath()))...)
		}
	}
	// A role stays listed as running while its services come back.
	for _, r := range roles() {
		stuck := slices.DeleteFunc(n.unready(r.path), func(s *pb.ServiceStatus) bool { return n.age(s.GetSince().AsTime()) < startTime || n.loops(s) })
		if len(stuck) > 0 && r.in(n.status().GetRunning()) && r.in(n.record().GetRoles()) {
			s := deepest(stuck)
			findings = append(findings, n.problem("service", fmt.Sprintf("for %s, %s", seconds(n.age(s.GetSince().AsTime())), describe(s)), logs(s.GetPath()))...)
		}
	}
	return findings
}

func logs(path string) string { return "`" + strings.TrimSpace("metroctl node logs NODE "+path) + "`" }

func (s *Survey) judgeRoles(n *Node) (findings []Finding) {
	for _, r := range roles() {
		switch desired, running := r.in(n.record().GetRoles()), r.in(n.status().GetRunning()); {
		case desired && !running:
			next := logs(r.path)
			if r.name == "KubernetesWorker" && !slices.ContainsFunc(s.Nodes, func(n *Node) bool { return n.record().GetRoles().GetKubernetesController() != nil }) {
				next = "a worker needs a controller: `metroctl node add role cm,kc NODE`"
			}
			findings = append(findings, n.problem("role", r.name+" is one of its roles, but does not run: "+n.holdup(r.path), next)...)
		case running && !desired:
			findings = append(findings, n.problem("role", r.name+" was removed, but still runs: "+n.holdup(r.path), logs(r.path))...)
		}
	}
	return findings
}

func noticeCrash(n *Node) []Finding {
	crashed := n.vitals().GetCrashed()
	ago := n.age(crashed.AsTime())
	if crashed == nil || ago > noticeTime {
		return nil
	}
	return n.notice("service", fmt.Sprintf("the node process crashed %s ago", seconds(ago)), "`metroctl node logs NODE --previous`")
}
