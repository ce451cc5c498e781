package supervisor

import (
	"encoding/json"
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.uber.org/zap/zapcore"
)

// ParseKlog reads a line in the text format of Kubernetes' klog:
//
//	W0102 15:04:05.000000     7 file.go:12] message
//
// Like ParseJSON, it drops the time, which the log tree keeps itself,
// and passes a line in any other format unchanged, at Info.
func ParseKlog(line string) (zapcore.Level, string) {
	header, message, ok := strings.Cut(line, "] ")
	if !ok || len(header) < len("W0102 15:04:05") || header[5] != ' ' || strings.Trim(header[1:5], "0123456789") != "" {
		return zapcore.InfoLevel, line
	}
	switch header[0] {
	case 'I':
		return zapcore.InfoLevel, message
	case 'W':
		return zapcore.WarnLevel, message
	case 'E':
		return zapcore.ErrorLevel, message
	case 'F':
		return zapcore.FatalLevel, message
	}
	return zapcore.InfoLevel, line
}

// ParseJSON reads a line of zap's or logrus's JSON. Fields follow the message
// as key=value, sorted by key.
func ParseJSON(line string) (zapcore.Level, string) {
	var object map[string]json.RawMessage
	if json.Unmarshal([]byte(line), &object) != nil {
		return zapcore.InfoLevel, line
	}
	fields := make(map[string]string, len(object))
	for key, raw := range object {
		var text string
		if raw[0] != '"' || json.Unmarshal(raw, &text) != nil {
			text = string(raw)
		}
		fields[key] = text
	}
	return fromFields(line, fields)
}

// fromFields renders the fields of a structured line.
func fromFields(line string, fields map[string]string) (zapcore.Level, string) {
	name, ok := fields["level"]
	if !ok {
		return zapcore.InfoLevel, line
	}
	level, err := zapcore.ParseLevel(name)
	if name == "trace" {
		level = zapcore.DebugLevel
	} else if err != nil {
		return zapcore.InfoLevel, line
	}
	words := []string{fields["msg"]}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		switch value := fields[key]; {
		case key == "level", key == "msg", key == "time", key == "ts", key == "caller":
		case value == "" || strings.ContainsAny(value, " \t\"="):
			words = append(words, key+"="+strconv.Quote(value))
		default:
			words = append(words, key+"="+value)
		}
	}
	return level, strings.TrimSpace(strings.Join(words, " "))
}
