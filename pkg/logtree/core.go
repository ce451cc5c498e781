package logtree

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.uber.org/zap/zapcore"
)

// MaxLine is the length in bytes past which a message is cut.
const MaxLine = 8 << 10

// core is the zapcore.Core that writes to a Tree.
type core struct {
	tree   *Tree
	path   string
	fields string // from With, rendered
}

func (*core) Enabled(zapcore.Level) bool { return true }

func (*core) Sync() error { return nil }

func (c *core) With(fields []zapcore.Field) zapcore.Core {
	return &core{tree: c.tree, path: c.path, fields: c.fields + render(fields)}
}

func (c *core) Check(e zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	return checked.AddCore(e, c)
}

func (c *core) Write(e zapcore.Entry, fields []zapcore.Field) error {
	c.tree.write(Entry{
		Time:    e.Time,
		Path:    Join(c.path, e.LoggerName),
		Level:   e.Level,
		Message: Line(e.Message + c.fields + render(fields)),
	})
	return nil
}

// render writes each field as " key=value", quoting values that need it.
func render(fields []zapcore.Field) string {
	var out []byte
	for _, field := range fields {
		values := zapcore.NewMapObjectEncoder()
		field.AddTo(values)
		for _, key := range slices.Sorted(maps.Keys(values.Fields)) {
			value := fmt.Sprint(values.Fields[key])
			if value == "" || strings.ContainsAny(value, " \t\"=") {
				value = strconv.Quote(value)
			}
			out = fmt.Appendf(out, " %s=%s", key, value)
		}
	}
	return string(out)
}

// Line returns text as one line of printable UTF-8. Tabs stay, and whatever
// else does not print is escaped as in Go. Past MaxLine it is cut, and ends in
// an ellipsis.
func Line(text string) string {
	var line strings.Builder
	line.Grow(min(len(text), MaxLine))
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		char := text[:size]
		text = text[size:]
		if invalid := r == utf8.RuneError && size == 1; invalid || r != '\t' && !unicode.IsPrint(r) {
			char = strings.Trim(strconv.Quote(char), `"`)
		}
		if line.Len()+len(char) > MaxLine {
			return line.String() + "…"
		}
		line.WriteString(char)
	}
	return line.String()
}
