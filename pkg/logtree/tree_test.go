package logtree

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode"
	"unicode/utf8"

	"go.uber.org/goleak"
	"go.uber.org/zap"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func messages(ctx context.Context, tree *Tree, q Query) []string {
	var list []string
	for e := range tree.Read(ctx, q) {
		list = append(list, e.Message)
	}
	return list
}

func TestQuery(t *testing.T) {
	tree := New()
	tree.Logger("").Info("root")
	tree.Logger("a.b").Warn("child")
	tree.Logger("a").Debug("detail")
	tree.Logger("ab").Error("neighbour")
	tree.Logger("a").Named("b").Info("named")

	for want, q := range map[string]Query{
		"root child neighbour named": {Tail: -1},
		"child detail named":         {Path: "a", MinLevel: zap.DebugLevel, Tail: 9},
		"child named":                {Path: "a.b", Tail: -1},
		"neighbour named":            {Tail: 2},
		"child":                      {Path: "a", MinLevel: zap.WarnLevel, Tail: 1},
		"":                           {},
	} {
		if got := strings.Join(messages(t.Context(), tree, q), " "); got != want {
			t.Errorf("%+v: got %q, want %q", q, got, want)
		}
	}
}

func TestFields(t *testing.T) {
	tree := New()
	tree.Logger("").With(zap.Int("n", 1)).Info("dial\n", zap.Error(errors.New("no route")), zap.Duration("after", time.Second))
	want := []string{`dial\n n=1 error="no route" after=1s`}
	if got := messages(t.Context(), tree, Query{Tail: -1}); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNoisyPathEvictsOnlyItself(t *testing.T) {
	tree := New()
	tree.Logger("a").Info("quiet")
	noisy := tree.Logger("a.b")
	for i := range 20000 {
		noisy.Info(strconv.Itoa(i))
	}
	got := messages(t.Context(), tree, Query{Tail: -1})
	if got[0] != "quiet" || got[len(got)-1] != "19999" || len(got) > backlogBytes/recordBytes {
		t.Errorf("kept %d lines, from %q to %q", len(got), got[0], got[len(got)-1])
	}
}

func TestFollowJoinsPastToPresent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lines = 3000
		tree := New()
		halfway := make(chan struct{})
		go func() {
			for i := range lines {
				if i == lines/2 {
					close(halfway)
				}
				tree.Logger("a").Info(strconv.Itoa(i))
				tree.Logger("a").Debug("too detailed")
				tree.Logger("b").Info("elsewhere")
			}
		}()
		<-halfway
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		got := messages(ctx, tree, Query{Path: "a", Tail: -1, Follow: true})
		if len(got) != lines || len(tree.followers) != 0 {
			t.Fatalf("read %d lines, and left %d followers", len(got), len(tree.followers))
		}
		for i, message := range got {
			if message != strconv.Itoa(i) {
				t.Fatalf("line %d is %q", i, message)
			}
		}
	})
}

func TestSlowFollowerIsToldWhatItMissed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lines = 50000
		tree := New()
		log := tree.Logger("a")
		log.Error("first")
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		var got []string
		for e := range tree.Read(ctx, Query{MinLevel: zap.ErrorLevel, Tail: -1, Follow: true}) {
			if e.Message != "first" {
				got = append(got, e.Message)
				continue
			}
			for i := range lines { // the reader is stalled for all of these
				log.Error(strconv.Itoa(i))
			}
		}
		missed := lines - len(got[1:])
		if !strings.HasPrefix(got[0], fmt.Sprintf("missed %d lines", missed)) || got[1] != strconv.Itoa(missed) {
			t.Errorf("missed %d lines, and read %q", missed, got[:2])
		}
	})
}

func TestLine(t *testing.T) {
	for text, want := range map[string]string{
		"naïve \"q\" \\ \t\uFFFD":      "naïve \"q\" \\ \t\uFFFD",
		"\x1b[2J\r\xff\u202e":          `\x1b[2J\r\xff\u202e`,
		strings.Repeat("é", MaxLine/2): strings.Repeat("é", MaxLine/2),
		strings.Repeat("é", MaxLine):   strings.Repeat("é", MaxLine/2) + "…",
	} {
		if got := Line(text); got != want {
			t.Errorf("Line(%.20q) = %.40q, of %d bytes", text, got, len(got))
		}
	}
}

func TestLineIsAlwaysPrintableAndBounded(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	for range 200 {
		text := make([]byte, rand.New(source).IntN(MaxLine))
		if _, err := source.Read(text); err != nil {
			t.Fatal(err)
		}
		got := Line(string(text))
		control := strings.ContainsFunc(got, func(r rune) bool { return r != '\t' && unicode.IsControl(r) })
		if control || !utf8.ValidString(got) || len(got) > MaxLine+len("…") {
			t.Fatalf("Line(%q) = %q", text, got)
		}
	}
}
