package dashboard

import (
	"context"

	tea "charm.land/bubbletea/v2"

	"metropolis.local/pkg/logtree"
	pb "metropolis.local/proto/metropolis/v1"
)

// keptEntries bounds how far back the logs scroll.
const keptEntries = 1000

// subject is what a stream of logs is about.
type subject struct {
	node, address, path, text string
	severity                  pb.Severity
}

// logs is the tail of one subject's log. Its poll is the stream, which is opened anew in the round
// after it has ended.
type logs struct {
	poll
	subject
	stop    context.CancelFunc
	entries []*pb.LogEntry
	// back is how many entries lie below the screen, and column how much of each to the left of it.
	back, column int
}

// followLogs keeps a stream open for what is selected, and for nothing else.
func (m *model) followLogs() tea.Cmd {
	var node *pb.Node
	if len(m.Nodes) > 0 {
		node = m.Nodes[m.node.index]
	}
	if want := (subject{node.GetId(), node.GetStatus().GetExternalAddress(), m.service.key, m.search.text, m.severity}); want != m.logs.subject {
		if m.logs.stop != nil {
			m.logs.stop()
		}
		m.logs = &logs{subject: want}
	}
	l := m.logs
	if node == nil || !l.begin(m.round) {
		return nil
	}
	ctx, stop := context.WithCancel(m.ctx)
	l.stop = stop
	s := &stream{entries: make(chan *pb.LogEntry, keptEntries)}
	request := &pb.GetLogsRequest{Path: l.path, Text: l.text, MinSeverity: l.severity, Tail: new(uint32(keptEntries)), Follow: true}
	go func() {
		defer stop()
		defer close(s.entries)
		s.err = m.readLogs(ctx, node, request, s.entries)
	}()
	return l.receive(s, true)
}

type stream struct {
	entries chan *pb.LogEntry
	err     error // set before entries is closed
}

func (m *model) readLogs(ctx context.Context, node *pb.Node, request *pb.GetLogsRequest, entries chan<- *pb.LogEntry) error {
	conn, err := m.dial(node)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	replies, err := conn.GetLogs(ctx, request)
	if err != nil {
		return err
	}
	for {
		reply, err := replies.Recv()
		if err != nil {
			return err
		}
		entry := reply.GetEntry()
		select {
		case entries <- &pb.LogEntry{Time: entry.GetTime(), Severity: entry.GetSeverity(), Path: logtree.Line(entry.GetPath()), Message: logtree.Line(entry.GetMessage())}:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// receive takes all the entries that are waiting, so that a burst is drawn once. A stream begins
// with the past, so its first entries replace those of the stream before.
func (l *logs) receive(s *stream, first bool) tea.Cmd {
	return func() tea.Msg {
		entry, open := <-s.entries
		if !open {
			return answer(func() tea.Cmd { l.end(s.err); return nil })
		}
		batch := []*pb.LogEntry{entry}
		for range len(s.entries) {
			batch = append(batch, <-s.entries)
		}
		return answer(func() tea.Cmd {
			if first {
				l.entries, l.back, l.err = nil, 0, nil
			}
			l.add(batch)
			return l.receive(s, false)
		})
	}
}

// add leaves a reader who has scrolled back on the same entries, for as long as those are kept.
func (l *logs) add(batch []*pb.LogEntry) {
	l.entries = append(l.entries, batch...)
	l.entries = l.entries[max(0, len(l.entries)-keptEntries):]
	if l.back > 0 {
		l.back = min(l.back+len(batch), len(l.entries))
	}
}

func (l *logs) scroll(back, rows int) {
	limit := max(0, len(l.entries)-rows)
	l.back = max(0, min(min(l.back, limit)+back, limit))
}

func (l *logs) visible(rows int) []*pb.LogEntry {
	return window(l.entries, max(0, len(l.entries)-l.back-rows), rows)
}
