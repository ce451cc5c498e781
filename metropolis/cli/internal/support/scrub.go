package support

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	hidden = "(hidden)"
	// minHidden is the length of the shortest value to hide. Any shorter would match ordinary text.
	minHidden = 6
)

// A scrubber hides what looks like a secret, and values that are known to be private.
type scrubber struct {
	rules  []rule
	values *strings.Replacer
}

// A rule hides what its pattern matches, apart from the first group. Few lines hold any of its
// clues, in lower case, and looking for those is a hundred times faster than matching.
type rule struct {
	clues   []string
	pattern *regexp.Regexp
}

func newScrubber() scrubber {
	on := func(pattern string, clues ...string) rule { return rule{clues, regexp.MustCompile(pattern)} }
	return scrubber{values: strings.NewReplacer(), rules: []rule{
		on(`(?i)()(?:metroticket|metroinvite)\d+_\w+|AGE-SECRET-KEY-[\w-]+`, "metroticket", "metroinvite", "age-secret-key-"),
		on(`()eyJ[\w-]+\.[\w-]+\.[\w-]*`, "eyj"), // a JSON web token
		on(`(://)[^/\s@]+(?:@[^/\s@]+)*(?P<after>@)`, "@"),
		on(`(?i)(\b(?:bearer|basic) )[\w+/.~=-]{16,}`, "bearer ", "basic "),
		// Nothing tells where a password or a probe's command ends.
		on(`(?i)((?:password|passwd|authorization)[\\"]*[:=] ?).+`, "passw", "authorization"),
		on(`(?i)((?:cmd|command)=)\[.+`, "cmd=", "command="),
		// The kubelet quotes a container's output: in a failed hook's error, in an event that it could
		// not send, and in a value of many lines, which it indents.
		on(`(command )'.+`, "command '"),
		on(`(&Event\{.*?,Message:).+`, "&event{"),
		on(`(kubelet: \t).+`, "kubelet: \t"),
		on(`(?i)((?:token|secret|credential|signature|[-_]key|apikey)s?(?:=|\\*": ?))(?:"(?:[^"\\]|\\.)*"|\S+)`, "token", "secret", "credential", "signature", "key"),
	}}
}

func (s *scrubber) hide(values []string) {
	var forms []string
	for _, value := range values {
		for line := range strings.Lines(value) {
			if line = strings.TrimSpace(line); len(line) >= minHidden {
				quoted := strconv.Quote(line)
				forms = append(forms, line, quoted[1:len(quoted)-1])
			}
		}
	}
	// Earlier ones win, and a value that starts another must not leave the other's end showing.
	slices.SortFunc(forms, func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) })
	var pairs []string
	for _, form := range slices.Compact(forms) {
		pairs = append(pairs, form, hidden)
	}
	s.values = strings.NewReplacer(pairs...)
}

var privateKey = regexp.MustCompile(`-----BEGIN [A-Z ]*PRIVATE KEY-----(?:(?s:.*?)-----END [A-Z ]*PRIVATE KEY-----|.*)`)

func (s *scrubber) text(text string) string {
	var out strings.Builder
	for line := range strings.Lines(s.values.Replace(privateKey.ReplaceAllLiteralString(text, hidden))) {
		lower := strings.ToLower(line)
		for _, r := range s.rules {
			if slices.ContainsFunc(r.clues, func(clue string) bool { return strings.Contains(lower, clue) }) {
				line = r.pattern.ReplaceAllString(line, "${1}"+hidden+"${after}")
			}
		}
		out.WriteString(line)
	}
	return out.String()
}

// tree scrubs the strings in a decoded JSON value.
func (s *scrubber) tree(value any) any {
	switch value := value.(type) {
	case string:
		return s.text(value)
	case []any:
		for i := range value {
			value[i] = s.tree(value[i])
		}
	case map[string]any:
		for key := range value {
			value[key] = s.tree(value[key])
		}
	}
	return value
}
