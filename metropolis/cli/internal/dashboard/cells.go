package dashboard

import (
	"strings"

	"github.com/charmbracelet/x/ansi"

	"metropolis.local/pkg/logtree"
)

// cells is part of a line that is safe to draw: printable text, and this package's own styles.
// A string becomes cells only through style.of.
type cells string

// A style is the parameter of an SGR sequence. The colours are the terminal's own, to suit its theme.
type style string

const (
	plain    style = ""
	strong   style = "1"
	faint    style = "2"
	reversed style = "7"
	bad      style = "31"
	good     style = "32"
	doubtful style = "33"
	accent   style = "36"
)

func (s style) of(text string) cells {
	text = strings.ReplaceAll(logtree.Line(text), "\t", " ")
	if s == plain {
		return cells(text)
	}
	return cells("\x1b[" + string(s) + "m" + text + "\x1b[m")
}

func (c cells) width() int { return ansi.StringWidth(string(c)) }

// fit cuts or pads c to exactly width columns.
func (c cells) fit(width int) cells { return c.fill(width, " ") }

func (c cells) fill(width int, padding cells) cells {
	if width <= 0 {
		return ""
	}
	c = cells(ansi.Truncate(string(c), width, "…"))
	return c + padding.times(width-c.width())
}

func (c cells) times(n int) cells { return cells(strings.Repeat(string(c), max(0, n))) }

// from drops the first columns of c.
func (c cells) from(column int) cells { return cells(ansi.TruncateLeft(string(c), column, "")) }

// restyled returns the text of c in one style.
func (c cells) restyled(s style) cells { return s.of(ansi.Strip(string(c))) }

// wrap breaks text into lines of at most width columns.
func (s style) wrap(text string, width int) (lines []cells) {
	for line := range strings.SplitSeq(ansi.Wrap(string(plain.of(text)), max(1, width), ""), "\n") {
		lines = append(lines, s.of(line))
	}
	return lines
}
