package cluster

import (
	"fmt"
	"strings"
	"testing"
)

// Step runs f as a subtest, and ends the story if it fails, since what follows builds on it.
func Step(t *testing.T, name string, f func(*testing.T)) {
	t.Helper()
	if !t.Run(name, f) {
		t.FailNow()
	}
}

// Must ends the test if err is not nil.
func Must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Contains returns an error unless text holds all the parts.
func Contains(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("want %q in:\n%s", part, text[max(0, len(text)-4096):])
		}
	}
	return nil
}

// MustContain ends the test unless text holds all the parts.
func MustContain(t *testing.T, text string, parts ...string) {
	t.Helper()
	Must(t, Contains(text, parts...))
}

// Equal ends the test unless got is want.
func Equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}
