package dashboard

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// newTestModel has nodes that cannot be dialled. The test plays Bubble Tea's loop, and the answers.
func newTestModel(t *testing.T, nodes int) *model {
	m := newModel(t.Context(), Config{
		Name: "test",
		Survey: func(context.Context) (*pb.GetClusterResponse, []*pb.Node, error) {
			return nil, nil, errors.New("no quorum")
		},
		Dial:    func(*pb.Node) (*client.Node, error) { return nil, errors.New("no route") },
		Explain: error.Error,
	})
	for i := range nodes {
		m.Nodes = append(m.Nodes, &pb.Node{Id: fmt.Sprint(i), Name: fmt.Sprint("node-", i), Status: &pb.NodeStatus{ExternalAddress: "here"}})
	}
	m.View() // Bubble Tea draws once before any message.
	m.Update(tea.WindowSizeMsg{Width: 120, Height: 40})
	return m
}

func (m *model) change(f func()) { m.Update(answer(func() tea.Cmd { f(); return nil })) }

func (m *model) keys(keys ...string) {
	for _, key := range keys {
		m.change(func() { m.press(key) })
	}
}

func (m *model) shows(t *testing.T, patterns ...string) {
	t.Helper()
	screen := ansi.Strip(m.View().Content)
	for _, pattern := range patterns {
		if !regexp.MustCompile(pattern).MatchString(screen) {
			t.Fatalf("want %q in\n%s", pattern, screen)
		}
	}
}

// awkwardText mixes what a terminal would act on with what is wide, empty or malformed.
func awkwardText(r *rand.Rand) (text string) {
	parts := []string{"\x1b[2J", "\x1b[41m", "\x1b]0;title\a", "\u009b", "\x9b", "\r", "\n", "\t", "\b", "\u202e", "\xff", "界", ".", " ", "word"}
	for range r.IntN(12) {
		text += parts[r.IntN(len(parts))]
	}
	return text
}

// disturb makes any one thing happen that can.
func disturb(m *model, r *rand.Rand) {
	text := func() string { return awkwardText(r) }
	switch r.IntN(8) {
	case 0:
		m.width, m.height = r.IntN(160), r.IntN(50)
	case 1:
		m.Nodes, m.cluster, m.survey.err = nil, &pb.GetClusterResponse{Settings: &pb.ClusterSettings{Name: text()}, LeaderId: "1"}, nil
		for _, id := range r.Perm(r.IntN(30)) {
			m.Nodes = append(m.Nodes, &pb.Node{Id: fmt.Sprint(id), Name: text(), Status: &pb.NodeStatus{ExternalAddress: text(), Version: text()}})
		}
	case 2:
		m.cluster, m.survey.err = nil, errors.New(text())
	case 3:
		heard := report{usage: &pb.GetUsageResponse{
			Uptime: durationpb.New(time.Duration(r.Int64())), ProcessorTime: durationpb.New(time.Duration(r.Int64())), Processors: r.Uint32N(3),
			MemoryUsedBytes: r.Uint64(), MemoryTotalBytes: r.Uint64N(2), DiskUsedBytes: r.Uint64(), DiskTotalBytes: r.Uint64(),
		}}
		for i := range r.IntN(60) {
			heard.services = append(heard.services, &pb.ServiceStatus{Path: text() + fmt.Sprint(i), State: text(), Note: text(), LastError: text(), Restarts: r.Uint32N(3)})
		}
		m.selected().hear(heard, nil)
	case 4:
		m.selected().hear(report{}, errors.New(text()))
	case 5:
		for range r.IntN(60) {
			m.logs.add([]*pb.LogEntry{{Path: text(), Message: text(), Severity: pb.Severity(r.IntN(7) - 1)}})
		}
	default:
		keys := strings.Fields("tab shift+tab enter esc up down pgup pgdown home end left right s")
		m.press(keys[r.IntN(len(keys))])
	}
}

func TestTheScreenFitsAndHoldsOnlyText(t *testing.T) {
	ownStyles := regexp.MustCompile(`\x1b\[(|1|2|7|31|32|33|36)m`)
	r, m := rand.New(rand.NewPCG(1, 2)), newTestModel(t, 0)
	for step := range 3000 {
		m.change(func() { disturb(m, r) })
		lines := strings.Split(ownStyles.ReplaceAllString(m.View().Content, ""), "\n")
		if m.height > 0 && len(lines) != m.height {
			t.Fatalf("step %d: %d lines on a screen of %d", step, len(lines), m.height)
		}
		for _, line := range lines[:m.height] {
			if ansi.StringWidth(line) != m.width || !utf8.ValidString(line) || strings.ContainsFunc(line, func(r rune) bool { return !unicode.IsPrint(r) }) {
				t.Fatalf("step %d: %q on a screen %d wide", step, line, m.width)
			}
		}
	}
}

func TestOnlyNodesOnScreenAreAsked(t *testing.T) {
	m := newTestModel(t, 5000)
	m.Update(nextRound{})
	m.keys("end")
	m.shows(t, `> ?node-4999`)
	if len(m.watched) != m.nodeRows() || !m.watched["4999"].asking {
		t.Errorf("%d nodes are watched for %d rows", len(m.watched), m.nodeRows())
	}
	if m.round++; m.probeVisible() != nil {
		t.Error("a node that has yet to answer was asked again")
	}
}

func TestTheCursorStaysWithItsNode(t *testing.T) {
	m := newTestModel(t, 4)
	m.keys("down", "down")
	m.change(func() { m.Nodes = m.Nodes[1:] })
	m.shows(t, ">node-2", "Services of node-2")
	m.change(func() { m.Nodes = m.Nodes[:1] })
	m.shows(t, ">node-1", "Logs of node-1")
}

func TestWhatWasLastHeardStays(t *testing.T) {
	m := newTestModel(t, 1)
	m.Update(nextRound{})
	usage := func(uptime, busy time.Duration) *pb.GetUsageResponse {
		return &pb.GetUsageResponse{Uptime: durationpb.New(uptime), ProcessorTime: durationpb.New(busy), Processors: 4, MemoryUsedBytes: 3 << 30}
	}
	heard := report{
		self: &pb.Node{
			Name:   "node-0",
			Roles:  &pb.Roles{ConsensusMember: &pb.Roles_ConsensusMember{}, KubernetesController: &pb.Roles_KubernetesController{}},
			Status: &pb.NodeStatus{Running: &pb.Roles{ConsensusMember: &pb.Roles_ConsensusMember{}, KubernetesWorker: &pb.Roles_KubernetesWorker{}}},
		},
		services: []*pb.ServiceStatus{{State: "healthy"}, {Path: "etcd", State: "backoff", Restarts: 3, LastError: "disk full"}},
	}
	for _, heard.usage = range []*pb.GetUsageResponse{usage(time.Second, 0), usage(3*time.Second, 2*time.Second)} {
		m.change(func() { m.selected().hear(heard, nil) })
	}
	m.round, m.survey.asking = m.round+1, false
	m.Update(m.askCurators()())
	m.keys("tab", "down")
	m.shows(t, "test +no quorum", `node-0 +UNKNOWN +cm,\+kc,-kw +1 failing .* 25% .* 3\.0Gi`, "Logs of etcd", "Last error: disk full")

	m.change(func() { m.selected().hear(report{}, errors.New("no route")) })
	m.shows(t, `-kw +no answer *\n`, "No answer for .*: no route", "etcd +backoff ×3")
}

func TestSearchTakesEveryKeyAsText(t *testing.T) {
	m := newTestModel(t, 1)
	for _, key := range "/qs1" {
		m.Update(tea.KeyPressMsg{Code: key, Text: string(key)})
	}
	m.Update(tea.KeyPressMsg{Code: tea.KeyBackspace})
	m.Update(tea.PasteMsg{Content: "\x1b[2J"})
	m.shows(t, `/qs\\x1b\[2J +enter searches`)
	m.Update(tea.KeyPressMsg{Code: tea.KeyEnter})
	asked := m.logs.subject
	m.keys("/")
	m.Update(tea.KeyPressMsg{Code: tea.KeyEscape})
	if asked.text != `qs\x1b[2J` || m.logs.text != "" {
		t.Errorf("it asked for %q, and then for %q", asked.text, m.logs.text)
	}
}

func TestLogsScrollAndResume(t *testing.T) {
	m := newTestModel(t, 1)
	s := &stream{entries: make(chan *pb.LogEntry, 2*keptEntries)}
	deliver := func(first bool, from, to int) {
		for i := from; i <= to; i++ {
			s.entries <- &pb.LogEntry{Message: fmt.Sprintf("line %d.", i)}
		}
		m.Update(m.logs.receive(s, first)())
	}
	deliver(true, 1, 1500)
	m.keys("shift+tab", "home")
	m.shows(t, `Logs of .*\n.* line 501\.`)
	m.keys("end", "up")
	deliver(false, 1501, 1510)
	m.shows(t, `\(11 newer\)`, `line 1499\. *\n q quit`)
	deliver(true, 1, 1)
	m.shows(t, `Logs of .*\n.* line 1\. *\n +\n`)
}
