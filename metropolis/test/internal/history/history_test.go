package history

import (
	"io"
	"strings"
	"testing"
	"time"
)

func write(began, ended time.Duration, key int, value string, answer ...string) Call {
	call := read(began, ended, answer...)
	call.Key, call.Value, call.Failed = key, value, len(answer) == 0
	return call
}

func read(began, ended time.Duration, answer ...string) Call {
	call := Call{Began: began, Ended: ended}
	copy(call.Answer[:], answer)
	return call
}

func TestLinearizable(t *testing.T) {
	first := write(1, 2, 0, "a", "a")
	for name, c := range map[string]struct {
		calls []Call
		sound bool
	}{
		"writes that overlap":                {[]Call{write(1, 4, 0, "a", "a", "b"), write(2, 3, 1, "b", "", "b")}, true},
		"a failed write that is never seen":  {[]Call{first, write(3, 4, 0, "b"), read(5, 6, "a")}, true},
		"a failed write that lands late":     {[]Call{first, write(3, 4, 0, "b"), read(5, 6, "a"), read(7, 8, "b")}, true},
		"a failed read":                      {[]Call{first, {Began: 3, Ended: 4, Failed: true}}, true},
		"a stale read":                       {[]Call{first, write(3, 4, 0, "b", "b"), read(5, 6, "a")}, false},
		"a lost update":                      {[]Call{write(1, 4, 0, "a", "a"), write(2, 3, 1, "b", "", "b")}, false},
		"a failed write that comes and goes": {[]Call{first, write(3, 4, 0, "b"), read(5, 6, "b"), read(7, 8, "a")}, false},
		"a value from the future":            {[]Call{read(1, 2, "b"), write(3, 4, 0, "b")}, false},
	} {
		if err := Linearizable(c.calls, io.Discard); (err == nil) != c.sound {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestInOrder(t *testing.T) {
	calls := []Call{write(1, 2, 0, "a", "a"), write(3, 4, 0, "b", "b"), write(5, 6, 0, "late"), write(7, 8, 0, "c", "c")}
	saw := func(stream int, revision int64, value string) Sighting {
		return Sighting{stream, revision, Labels{value}}
	}
	if err := InOrder([]Sighting{saw(0, 1, ""), saw(0, 4, "c"), saw(1, 2, "a"), saw(1, 4, "c"), saw(1, 5, "late")}, calls); err != nil {
		t.Error(err)
	}
	for want, sightings := range map[string][]Sighting{
		"went back from revision": {saw(0, 3, "b"), saw(0, 2, "a")},
		"differ":                  {saw(0, 2, "a"), saw(1, 2, "b")},
		`back from "b" to "a"`:    {saw(0, 2, "a"), saw(0, 3, "b"), saw(1, 4, "a")},
		"no one wrote":            {saw(0, 2, "z")},
		"shown after":             {saw(0, 2, "b"), saw(0, 3, "a")},
	} {
		if err := InOrder(sightings, calls); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
