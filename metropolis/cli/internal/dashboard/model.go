package dashboard

import (
	"context"
	"slices"
	"time"

	tea "charm.land/bubbletea/v2"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// interval is the time between rounds of questions.
	interval = 2 * time.Second
	// A curator takes 5 s to find that it has no quorum.
	surveyTimeout = 8 * time.Second
	probeTimeout  = 5 * time.Second
)

type pane int

const (
	nodesPane pane = iota
	servicesPane
	logsPane
	panes
)

// model is all that is on screen. Only Bubble Tea's loop touches it.
type model struct {
	Config
	ctx           context.Context // ends every call
	width, height int
	focus         pane
	round         int

	survey  poll
	cluster *pb.GetClusterResponse // nil unless the latest survey succeeded
	watched map[string]*watched    // the nodes on screen, by ID
	logs    *logs

	node, service cursor
	severity      pb.Severity
	search        search
}

// An answer is the outcome of a call, as the change that it makes to the model.
type answer func() tea.Cmd

type nextRound struct{}

func newModel(ctx context.Context, config Config) *model {
	return &model{Config: config, ctx: ctx, logs: &logs{}, severity: pb.Severity_SEVERITY_INFO}
}

func (m *model) Init() tea.Cmd { return func() tea.Msg { return nextRound{} } }

func (m *model) Update(msg tea.Msg) (tea.Model, tea.Cmd) {
	var next tea.Cmd
	switch msg := msg.(type) {
	case tea.WindowSizeMsg:
		m.width, m.height = msg.Width, msg.Height
	case tea.KeyPressMsg:
		if m.search.open && msg.String() != "ctrl+c" {
			m.search.press(msg)
		} else {
			next = m.press(msg.String())
		}
	case tea.PasteMsg:
		m.search.insert(msg.Content)
	case nextRound:
		m.round++
		next = tea.Tick(interval, func(time.Time) tea.Msg { return nextRound{} })
	case answer:
		next = msg()
	}
	// Whatever has changed, the cursors are put back on something, and what they show is asked for.
	m.node.clamp(keys(m.Nodes, (*pb.Node).GetId), m.nodeRows())
	probes := m.probeVisible()
	if services := m.selected().services; len(services) > 0 {
		m.service.clamp(keys(services, (*pb.ServiceStatus).GetPath), m.paneRows())
	}
	return m, tea.Batch(next, m.askCurators(), probes, m.followLogs())
}

func (m *model) press(key string) tea.Cmd {
	const all = 1 << 30
	page := max(1, m.paneRows()-1)
	if m.focus == nodesPane {
		page = m.nodeRows()
	}
	switch key {
	case "q", "ctrl+c":
		return tea.Quit
	case "ctrl+z":
		return tea.Suspend
	case "tab":
		m.focus = (m.focus + 1) % panes
	case "shift+tab":
		m.focus = (m.focus + panes - 1) % panes
	case "enter":
		m.focus = min(m.focus+1, logsPane)
	case "esc":
		m.focus = max(m.focus-1, nodesPane)
	case "up", "k":
		m.move(-1)
	case "down", "j":
		m.move(1)
	case "pgup":
		m.move(-page)
	case "pgdown":
		m.move(page)
	case "home", "g":
		m.move(-all)
	case "end", "G":
		m.move(all)
	case "left", "h":
		m.logs.column = max(0, m.logs.column-m.width/4)
	case "right", "l":
		m.logs.column += m.width / 4
	case "/":
		m.search.open = true
	case "s":
		m.severity = m.severity%pb.Severity_SEVERITY_ERROR + 1
	}
	return nil
}

func (m *model) move(by int) {
	switch m.focus {
	case nodesPane:
		m.node.move(keys(m.Nodes, (*pb.Node).GetId), by)
	case servicesPane:
		m.service.move(keys(m.selected().services, (*pb.ServiceStatus).GetPath), by)
	default:
		m.logs.scroll(-by, m.logRows())
	}
}

// A cursor selects a row of a list that changes. It follows the row's key, and if that leaves the
// list, stays where it was.
type cursor struct {
	key        string
	index, top int
}

func (c *cursor) move(keys []string, by int) {
	if len(keys) > 0 {
		c.index = max(0, min(c.index+by, len(keys)-1))
		c.key = keys[c.index]
	}
}

// awaitCluster finds the row again, and scrolls as little as brings it among the rows on screen.
func (c *cursor) clamp(keys []string, rows int) {
	if i := slices.Index(keys, c.key); i >= 0 {
		c.index = i
	}
	c.move(keys, 0)
	c.top = max(0, min(c.top, c.index, len(keys)-rows), c.index-max(1, rows)+1)
}

// window returns the rows of list that are on screen.
func window[T any](list []T, top, rows int) []T {
	return list[min(top, len(list)):min(top+rows, len(list))]
}

func keys[T any](list []T, key func(T) string) []string {
	all := make([]string, len(list))
	for i, item := range list {
		all[i] = key(item)
	}
	return all
}
