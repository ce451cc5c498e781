package dashboard

import (
	"cmp"
	"context"
	"errors"
	"time"

	tea "charm.land/bubbletea/v2"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// A poll is a question that is put once a round, but never twice at a time.
type poll struct {
	round  int
	asking bool
	err    error     // of the latest attempt
	heard  time.Time // when one last succeeded
}

// begin reports whether the question is due, and if so counts it as asked.
func (p *poll) begin(round int) bool {
	if p.asking || p.round == round {
		return false
	}
	p.round, p.asking = round, true
	return true
}

func (p *poll) end(err error) {
	if p.asking, p.err = false, err; err == nil {
		p.heard = time.Now()
	}
}

func (m *model) askCurators() tea.Cmd {
	if !m.survey.begin(m.round) {
		return nil
	}
	return func() tea.Msg {
		ctx, cancel := context.WithTimeout(m.ctx, surveyTimeout)
		defer cancel()
		cluster, nodes, err := m.Survey(ctx)
		return answer(func() tea.Cmd {
			m.survey.end(err)
			if m.cluster = nil; err == nil {
				m.cluster, m.Nodes = cluster, nodes
			}
			return nil
		})
	}
}

// watched is what a node says of itself.
type watched struct {
	poll
	report
	// busy is the share of the processors that it used between its last two reports, if it has made two.
	busy *float64
}

type report struct {
	self     *pb.Node
	services []*pb.ServiceStatus
	usage    *pb.GetUsageResponse
}

// reportOf returns an empty record for a node that has not been asked.
func (m *model) reportOf(id string) *watched { return cmp.Or(m.watched[id], &watched{}) }

func (m *model) selected() *watched { return m.reportOf(m.node.key) }

// probeVisible asks the nodes on screen that are due, and forgets the others.
func (m *model) probeVisible() tea.Cmd {
	var probes []tea.Cmd
	before := m.watched
	m.watched = map[string]*watched{}
	for _, node := range window(m.Nodes, m.node.top, m.nodeRows()) {
		w := before[node.GetId()]
		if w == nil {
			w = &watched{}
		}
		if m.watched[node.GetId()] = w; w.begin(m.round) {
			probes = append(probes, func() tea.Msg {
				r, err := m.probe(node)
				return answer(func() tea.Cmd { w.hear(r, err); return nil })
			})
		}
	}
	return tea.Batch(probes...)
}

// dial makes a new connection for each use, which has no backoff to sit out and no old address.
func (m *model) dial(node *pb.Node) (*client.Node, error) {
	if node.GetStatus().GetExternalAddress() == "" {
		return nil, errors.New("it has not reported an address")
	}
	return m.Dial(node)
}

func (m *model) probe(node *pb.Node) (report, error) {
	conn, err := m.dial(node)
	if err != nil {
		return report{}, err
	}
	defer func() { _ = conn.Close() }()
	ctx, cancel := context.WithTimeout(m.ctx, probeTimeout)
	defer cancel()
	status, err := conn.GetStatus(ctx, &pb.GetStatusRequest{})
	if err != nil {
		return report{}, err
	}
	tree, err := conn.GetTree(ctx, &pb.GetTreeRequest{})
	if err != nil {
		return report{}, err
	}
	// A node that cannot tell its usage has all the more need to show its services.
	usage, _ := conn.GetUsage(ctx, &pb.GetUsageRequest{})
	return report{self: status.GetNode(), services: tree.GetServices(), usage: usage}, nil
}

// hear keeps the services of a node that has fallen silent, since they may say why.
func (w *watched) hear(r report, err error) {
	w.end(err)
	w.busy = busyBetween(w.usage, r.usage)
	if w.usage = nil; err == nil {
		w.report = r
	}
}

// busyBetween returns nil unless both are from one boot.
func busyBetween(before, after *pb.GetUsageResponse) *float64 {
	capacity := (after.GetUptime().AsDuration() - before.GetUptime().AsDuration()).Seconds() * float64(after.GetProcessors())
	used := (after.GetProcessorTime().AsDuration() - before.GetProcessorTime().AsDuration()).Seconds()
	if before == nil || capacity <= 0 || used < 0 {
		return nil
	}
	return new(used / capacity)
}
