package supervisor

import (
	"testing"

	"go.uber.org/zap/zapcore"
)

var parsers = map[string]func(string) (zapcore.Level, string){"klog": ParseKlog, "json": ParseJSON}

func TestParse(t *testing.T) {
	for _, c := range []struct{ format, line, want string }{
		{"klog", `I0102 15:04:05.000000       7 a.go:12] "up" ports=[1] x`, `info "up" ports=[1] x`},
		{"klog", `W0102 15:04:05.000000       7 a.go:12] slow`, `warn slow`},
		{"klog", `E0102 15:04:05.000000 1234567 a.go:12] bad`, `error bad`},
		{"klog", `F0102 15:04:05.000000       7 a.go:12] end`, `fatal end`},
		{"json", `{"level":"warn","ts":1.5,"caller":"a.go:1","msg":"slow","took":"1 s","id":18446744073709551615}`, `warn slow id=18446744073709551615 took="1 s"`},
		{"json", `{"level":"warning","msg":"slow","time":"now","error":null,"list":[1,2]}`, `warn slow error=null list=[1,2]`},
		{"json", `{"level":"trace","msg":"step"}`, `debug step`},
	} {
		level, message := parsers[c.format](c.line)
		if got := level.String() + " " + message; got != c.want {
			t.Errorf("%s: got %s, want %s", c.line, got, c.want)
		}
	}
}

func TestParsePassesOtherLinesUnchanged(t *testing.T) {
	for format, parse := range parsers {
		for _, line := range []string{
			"", "] ", "null", "{}", `{"level":"error"`, `{"level":3}`, `{"level":"loud"}`, "level=error",
			"Error in the list [a b] here", "X0102 15:04:05.000000 7 a.go:12] odd",
		} {
			if level, message := parse(line); level != zapcore.InfoLevel || message != line {
				t.Errorf("%s: %q became %v %q", format, line, level, message)
			}
		}
	}
}

// Any line gets a known level, and grows by no more than its quoting.
func FuzzParse(f *testing.F) {
	f.Add(`W0102 15:04:05.000000       7 a.go:12] slow`)
	f.Add(`{"level":"warn","ts":1.5,"msg":"slow","list":[1,2]}`)
	f.Fuzz(func(t *testing.T, line string) {
		for format, parse := range parsers {
			level, message := parse(line)
			if level < zapcore.DebugLevel || level > zapcore.FatalLevel || len(message) > 4*len(line) {
				t.Errorf("%s: got %v %q", format, level, message)
			}
		}
	})
}
