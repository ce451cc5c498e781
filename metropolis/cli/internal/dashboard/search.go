package dashboard

import (
	tea "charm.land/bubbletea/v2"

	"metropolis.local/pkg/logtree"
)

// maxSearchRunes stays within the 200 bytes that a node takes.
const maxSearchRunes = 50

// search is what the logs are narrowed to. The node does the searching, so it reaches all that is on disk.
type search struct {
	text string
	// draft is being typed while open is set.
	draft []rune
	open  bool
}

func (s *search) press(key tea.KeyPressMsg) {
	switch key.String() {
	case "enter":
		*s = search{text: string(s.draft)}
	case "esc":
		*s = search{}
	case "backspace":
		s.draft = s.draft[:max(0, len(s.draft)-1)]
	default:
		s.insert(key.Text)
	}
}

// insert escapes what does not print, as the log does.
func (s *search) insert(text string) {
	if s.open {
		s.draft = append(s.draft, []rune(logtree.Line(text))...)
		s.draft = s.draft[:min(len(s.draft), maxSearchRunes)]
	}
}
