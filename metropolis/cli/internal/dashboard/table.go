package dashboard

import (
	"fmt"
	"math"
	"strings"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	maxColumnWidth = 28
	gaugeWidth     = 6
)

// nodeTable returns a heading and nodeRows lines. Columns that do not fit are left out, from the right.
func (m *model) nodeTable() []cells {
	var heading []cells
	for _, name := range []string{"NAME", "HEALTH", "ROLES", "SERVICES", "CPU", "MEMORY", "DISK", "LOAD", "ADDRESS", "VERSION"} {
		heading = append(heading, faint.of(name))
	}
	rows := [][]cells{heading}
	for _, node := range window(m.Nodes, m.node.top, m.nodeRows()) {
		rows = append(rows, m.nodeRow(node, m.reportOf(node.GetId())))
	}
	lines := make([]cells, 1+m.nodeRows())
	for column := range heading {
		width := 0
		for _, row := range rows {
			width = max(width, min(row[column].width(), maxColumnWidth))
		}
		if column > 0 && lines[0].width()+width >= m.width {
			break
		}
		for i, row := range rows {
			lines[i] += row[column].fit(width) + "  "
		}
	}
	for i := range rows {
		lines[i] = m.mark(lines[i].fit(m.width-1), m.width, nodesPane, i > 0 && m.node.top+i-1 == m.node.index)
	}
	return lines
}

func (m *model) nodeRow(node *pb.Node, w *watched) []cells {
	health := m.health(node)
	if m.cluster == nil && w.self != nil {
		node = w.self // Without a curator, the node's own word is the latest.
	}
	var cpu, memory, disk, load cells
	if w.busy != nil {
		cpu = gauge(*w.busy) + percent(*w.busy)
	}
	if u := w.usage; u != nil {
		memory = gauge(share(u.GetMemoryUsedBytes(), u.GetMemoryTotalBytes())) + size(u.GetMemoryUsedBytes())
		full := share(u.GetDiskUsedBytes(), u.GetDiskTotalBytes())
		disk, load = gauge(full)+percent(full), plain.of(fmt.Sprintf("%.2f", u.GetLoadAverage()))
	}
	return []cells{
		strong.of(node.GetName()), health, roles(node), w.verdict(), cpu, memory, disk, load,
		plain.of(node.GetStatus().GetExternalAddress()), plain.of(node.GetStatus().GetVersion()),
	}
}

// health is a curator's judgement, and so unknown without one.
func (m *model) health(node *pb.Node) cells {
	switch {
	case m.cluster == nil:
		return doubtful.of("UNKNOWN")
	case node.GetState() != pb.NodeState_NODE_STATE_UP:
		return doubtful.of(strings.TrimPrefix(node.GetState().String(), "NODE_STATE_"))
	case node.GetHealth() == pb.Health_HEALTH_HEALTHY:
		return good.of("HEALTHY")
	case node.GetHealth() == pb.Health_HEALTH_HEARTBEAT_TIMEOUT:
		return bad.of("TIMEOUT")
	}
	return doubtful.of("UNKNOWN")
}

// roles marks with + a role that has yet to start, and with - one that has yet to stop.
func roles(node *pb.Node) (list cells) {
	desired, running := node.GetRoles(), node.GetStatus().GetRunning()
	for _, role := range []struct {
		name             string
		desired, running bool
	}{
		{"cm", desired.GetConsensusMember() != nil, running.GetConsensusMember() != nil},
		{"kc", desired.GetKubernetesController() != nil, running.GetKubernetesController() != nil},
		{"kw", desired.GetKubernetesWorker() != nil, running.GetKubernetesWorker() != nil},
	} {
		if list != "" && (role.desired || role.running) {
			list += ","
		}
		switch {
		case role.desired && role.running:
			list += plain.of(role.name)
		case role.desired:
			list += doubtful.of("+" + role.name)
		case role.running:
			list += doubtful.of("-" + role.name)
		}
	}
	return list
}

// verdict sums up a node's services.
func (w *watched) verdict() cells {
	count := map[style]int{}
	for _, s := range w.services {
		count[stateStyle(s)]++
	}
	switch {
	case w.err != nil:
		return bad.of("no answer")
	case count[bad] > 0:
		return bad.of(fmt.Sprint(count[bad], " failing"))
	case count[doubtful] > 0:
		return doubtful.of(fmt.Sprint(count[doubtful], " changing"))
	case count[good] > 0:
		return good.of(fmt.Sprint(count[good], " healthy"))
	}
	return ""
}

func share(part, whole uint64) float64 { return float64(part) / float64(max(1, whole)) }

func gauge(share float64) cells {
	s := good
	if share >= 0.9 {
		s = bad
	} else if share >= 0.75 {
		s = doubtful
	}
	filled := int(math.Ceil(min(share, 1) * gaugeWidth))
	return s.of(strings.Repeat("■", filled)) + faint.of(strings.Repeat("·", gaugeWidth-filled))
}

func percent(share float64) cells { return plain.of(fmt.Sprintf(" %3.0f%%", 100*min(share, 1))) }

func size(bytes uint64) cells {
	if bytes < 1000<<20 {
		return plain.of(fmt.Sprintf(" %4dMi", bytes>>20))
	}
	return plain.of(fmt.Sprintf(" %4.1fGi", float64(bytes)/(1<<30)))
}
