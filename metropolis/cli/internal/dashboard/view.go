package dashboard

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// frameRows are the summary, the nodes' heading, the panes' titles and the keys.
	frameRows        = 4
	maxServicesWidth = 44
	maxDetailRows    = 4
)

func (m *model) nodeRows() int { return max(1, min(len(m.Nodes), (m.height-frameRows)/3)) }
func (m *model) paneRows() int { return max(0, m.height-frameRows-m.nodeRows()) }
func (m *model) logRows() int  { return m.paneRows() - len(m.details()) }

// servicesWidth is zero while the logs have the focus, and with it the whole width.
func (m *model) servicesWidth() int {
	if m.focus == logsPane {
		return 0
	}
	return min(maxServicesWidth, m.width*2/5)
}

func (m *model) View() tea.View {
	lines := slices.Concat([]cells{m.summary()}, m.nodeTable(), m.lowerPanes(), []cells{m.keyHelp()})
	var screen []string
	for _, line := range window(lines, 0, m.height) {
		screen = append(screen, string(line.fit(m.width)))
	}
	view := tea.NewView(strings.Join(screen, "\n"))
	view.AltScreen = true
	return view
}

func (m *model) summary() cells {
	line := " " + strong.of(cmp.Or(m.cluster.GetSettings().GetName(), m.Name)) + "   "
	if status.Code(m.survey.err) == codes.PermissionDenied {
		return line + bad.of("refused: "+m.Explain(m.survey.err))
	} else if m.survey.err != nil {
		return line + bad.of(m.Explain(m.survey.err))
	} else if m.cluster == nil {
		return line + faint.of("asking the curators")
	}
	healthy, leader := 0, "being elected"
	for _, node := range m.Nodes {
		if node.GetHealth() == pb.Health_HEALTH_HEALTHY {
			healthy++
		}
		if node.GetId() == m.cluster.GetLeaderId() {
			leader = node.GetName()
		}
	}
	verdict := good
	if healthy < len(m.Nodes) {
		verdict = doubtful
	}
	return line + verdict.of(fmt.Sprintf("%d of %d healthy", healthy, len(m.Nodes))) +
		faint.of("   leader ") + plain.of(leader) +
		faint.of("   failures tolerated ") + plain.of(fmt.Sprint(m.cluster.GetFailuresTolerated()))
}

func (m *model) keyHelp() (line cells) {
	if m.search.open {
		return " " + accent.of("/") + plain.of(string(m.search.draft)) + faint.of("   enter searches, esc shows all")
	}
	for _, key := range [][2]string{{"q", "quit"}, {"tab", "next pane"}, {"↑↓", "move"}, {"←→", "pan logs"}, {"s", "severity"}, {"/", "search"}} {
		line += " " + accent.of(key[0]) + " " + faint.of(key[1]) + "  "
	}
	return line
}

// mark shows a row as selected, more strongly if its pane has the focus.
func (m *model) mark(row cells, width int, p pane, selected bool) cells {
	switch {
	case !selected:
		return (" " + row).fit(width)
	case m.focus == p:
		return (">" + row).fit(width).restyled(reversed)
	default:
		return (accent.of(">") + row).fit(width)
	}
}

func (m *model) title(text string, width int, p pane) cells {
	s := strong
	if m.focus == p {
		s = accent
	}
	return (faint.of("─") + " " + s.of(text) + " ").fill(width, faint.of("─"))
}

// lowerPanes returns the services and the logs, side by side.
func (m *model) lowerPanes() []cells {
	name := "no node"
	if len(m.Nodes) > 0 {
		name = m.Nodes[m.node.index].GetName()
	}
	heading := "Logs of " + cmp.Or(m.logs.path, name) + ", from " + strings.ToLower(severityName(m.severity))
	if m.search.text != "" {
		heading += fmt.Sprintf(", with %q", m.search.text)
	}
	if m.logs.back > 0 {
		heading += fmt.Sprintf(" (%d newer)", m.logs.back)
	}
	width := m.servicesWidth()
	left := slices.Concat([]cells{m.title("Services of "+name, width, servicesPane)}, m.serviceLines(width))
	right := slices.Concat([]cells{m.title(heading, m.logsWidth(), logsPane)}, m.details(), m.logLines())
	lines := make([]cells, 1+m.paneRows())
	left, right = append(left, lines...), append(right, lines...)
	for i := range lines {
		switch {
		case width == 0:
			lines[i] = right[i]
		case i == 0:
			lines[i] = left[i] + faint.of("┬") + right[i]
		default:
			lines[i] = left[i].fit(width) + faint.of("│") + right[i]
		}
	}
	return lines
}

func (m *model) logsWidth() int {
	if width := m.servicesWidth(); width > 0 {
		return m.width - width - 1
	}
	return m.width
}

func (m *model) serviceLines(width int) (lines []cells) {
	const stateWidth = 13
	w := m.selected()
	for _, s := range window(w.services, m.service.top, m.paneRows()) {
		path := s.GetPath()
		name := plain.of("node")
		if path != "" {
			name = cells(" ").times(1+strings.Count(path, ".")) + plain.of(path[strings.LastIndex(path, ".")+1:])
		}
		state := stateStyle(s).of(s.GetState())
		if s.GetRestarts() > 0 {
			state += doubtful.of(fmt.Sprintf(" ×%d", s.GetRestarts()))
		}
		row := name.fit(width-stateWidth-1) + " " + state
		if w.err != nil {
			row = row.restyled(faint)
		}
		lines = append(lines, m.mark(row, width, servicesPane, path == m.service.key))
	}
	return lines
}

// stateStyle counts a service that is starting after a failure as failing still.
func stateStyle(s *pb.ServiceStatus) style {
	switch state := s.GetState(); {
	case state == "healthy":
		return good
	case state == "backoff", state == "unready", state == "starting" && s.GetRestarts() > 0:
		return bad
	case state == "starting", state == "stopping":
		return doubtful
	}
	return faint
}

// details is what stands above the logs: why the node is silent, or else what the service says of itself.
func (m *model) details() (lines []cells) {
	add := func(s style, label, text string) {
		if text != "" {
			for _, line := range s.wrap(label+text, m.logsWidth()-1) {
				lines = append(lines, " "+line)
			}
		}
	}
	switch w := m.selected(); {
	case w.err != nil && w.heard.IsZero():
		add(bad, "No answer: ", m.Explain(w.err))
	case w.err != nil:
		add(bad, fmt.Sprintf("No answer for %s: ", time.Since(w.heard).Round(time.Second)), m.Explain(w.err))
	case len(w.services) > 0:
		add(accent, "", w.services[m.service.index].GetNote())
		add(doubtful, "Last error: ", w.services[m.service.index].GetLastError())
		if m.logs.err != nil && !m.logs.asking {
			add(bad, "The logs have stopped: ", m.Explain(m.logs.err))
		}
	}
	return window(lines, 0, min(maxDetailRows, m.paneRows()/2))
}

func (m *model) logLines() (lines []cells) {
	for _, entry := range m.logs.visible(m.logRows()) {
		s := plain
		switch entry.GetSeverity() {
		case pb.Severity_SEVERITY_ERROR:
			s = bad
		case pb.Severity_SEVERITY_WARNING:
			s = doubtful
		}
		line := faint.of(entry.GetTime().AsTime().Format(time.TimeOnly)) + " " + s.of(severityName(entry.GetSeverity())[:1]) + " "
		if path := entry.GetPath(); path != m.logs.path {
			line += accent.of(path[strings.LastIndex(path, ".")+1:]) + " "
		}
		lines = append(lines, " "+(line+s.of(entry.GetMessage())).from(m.logs.column))
	}
	return lines
}

func severityName(s pb.Severity) string { return strings.TrimPrefix(s.String(), "SEVERITY_") }
