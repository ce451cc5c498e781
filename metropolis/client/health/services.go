package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"metropolis.local/metropolis/client/verdict"
	pb "metropolis.local/proto/metropolis/v1"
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

// verdict judges the node's services by its own clock.
func (n *Node) verdict() verdict.Verdict {
	return verdict.Of(n.Reply.GetServices(), n.vitals().GetAnswered().AsTime())
}

// holdup says what the service at path is waiting for.
func (n *Node) holdup(path string) string {
	down := n.verdict().Within(path).Down()
	if len(down) == 0 {
		return "the node has not acted on it"
	}
	top, culprit := down[0], down.Culprit()
	if top.Path != culprit.Path && top.Note != "" {
		return top.Note + "; " + culprit.Describe()
	}
	return culprit.Describe()
}

func judgeServices(n *Node) (findings []Finding) {
	services := n.verdict()
	lasting := func(s verdict.Service) []Finding {
		return n.problem("service", fmt.Sprintf("for %s, %s", seconds(n.age(s.Since)), s.Describe()), logs(s.Path))
	}
	for _, s := range services {
		switch s.Condition {
		case verdict.CrashLooping:
			cause := fmt.Sprintf("%s keeps failing, and has been restarted %d times: %s", cmp.Or(s.Path, "the node's tree"), s.Restarts, s.LastError)
			findings = append(findings, n.problem("service", cause, logs(s.Path))...)
		case verdict.Unready:
			findings = append(findings, lasting(s)...)
		}
	}
	// A role stays listed as running while its services come back.
	for _, r := range roles() {
		stuck := services.Within(r.path).Where(func(s verdict.Service) bool { return s.Condition == verdict.Stuck })
		if len(stuck) > 0 && r.in(n.status().GetRunning()) && r.in(n.record().GetRoles()) {
			findings = append(findings, lasting(stuck.Culprit())...)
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
			findings = append(findings, n.problem("role", "it has the role "+r.name+", but does not run it: "+n.holdup(r.path), next)...)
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
