package journal

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap/zapcore"

	"metropolis.local/pkg/logtree"
	"metropolis.local/pkg/supervisor"
)

// process is one run of the node process.
type process struct {
	*Journal
	stop func()
}

func start(t *testing.T, dir string) process {
	j := New(logtree.New(), dir)
	ctx, cancel := context.WithCancel(t.Context())
	go func() { _ = supervisor.New(j.tree).Run(ctx, j.Run) }()
	synctest.Wait()
	return process{j, func() { cancel(); synctest.Wait() }}
}

// say returns once the line is written.
func (p process) say(path, message string) {
	p.tree.Logger(path).Info(message)
	synctest.Wait()
}

func (p process) messages(q logtree.Query) (messages []string) {
	for e := range p.Read(context.Background(), q) {
		messages = append(messages, e.Message)
	}
	return messages
}

func (p process) want(t *testing.T, path string, want ...string) {
	t.Helper()
	if got := p.messages(logtree.Query{Path: path, Tail: -1}); !slices.Equal(got, want) {
		t.Errorf("at %q: got %.200q, want %.200q", path, got, want)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Whatever is in memory, on disk or in both, a query gets what it would of one plain list.
func TestReadingIsAsOfOneList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		random, dir := rand.New(rand.NewPCG(3, 4)), t.TempDir()
		paths, levels := []string{"a", "a.b", "ab", AuditPath}, []zapcore.Level{zapcore.DebugLevel, zapcore.InfoLevel, zapcore.ErrorLevel}
		var all []logtree.Entry
		for range 3 {
			p := start(t, dir)
			for range 400 {
				time.Sleep(time.Second)
				e := logtree.Entry{Time: time.Now(), Path: paths[random.IntN(4)], Level: levels[random.IntN(3)]}
				e.Message = fmt.Sprintf(`%d "path":"a" %s`, len(all), strings.Repeat("x", random.IntN(4000)))
				p.tree.Logger(e.Path).Log(e.Level, e.Message)
				all = append(all, e)
			}
			for range 15 {
				q := logtree.Query{Path: paths[random.IntN(4)], MinLevel: levels[random.IntN(3)], Tail: []int{-1, 0, 1, 150, 5000}[random.IntN(5)]}
				if random.IntN(2) == 0 {
					q.Since = all[random.IntN(len(all))].Time
				}
				var want []string
				for _, e := range all {
					if (e.Path == q.Path || strings.HasPrefix(e.Path, q.Path+".")) && e.Level >= q.MinLevel && !e.Time.Before(q.Since) {
						want = append(want, e.Message)
					}
				}
				if q.Tail >= 0 {
					want = want[max(0, len(want)-q.Tail):]
				}
				if got := p.messages(q); !slices.Equal(got, want) {
					t.Fatalf("%+v: got %d lines, want %d:\n%.5q\n%.5q", q, len(got), len(want), got, want)
				}
			}
			p.stop()
		}
	})
}

func TestAFollowerGetsThePastAndThenTheNew(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		p := start(t, dir)
		p.tree.Logger("a").Info("last words")
		p.stop()
		p = start(t, dir)
		defer p.stop()
		var got []string
		for e := range p.Read(t.Context(), logtree.Query{Path: "a", Tail: -1, Follow: true}) {
			if got = append(got, e.Message); len(got) == 3 {
				break
			}
			p.say("a", fmt.Sprint("after ", len(got)))
		}
		if want := []string{"last words", "after 1", "after 2"}; !slices.Equal(got, want) {
			t.Errorf("got %q", got)
		}
	})
}

func TestAReaderThatFallsBehindMissesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := start(t, t.TempDir())
		defer p.stop()
		p.say("a", "not wanted")
		p.say("a", "first")
		const burst = 400 // more than is held for a follower
		want := uint64(2)
		for e := range p.After(t.Context(), 1) {
			if e.Serial != want {
				t.Fatalf("got line %d, want %d", e.Serial, want)
			}
			for i := 0; want == 2 && i < burst; i++ {
				p.say("a", strings.Repeat("x", logtree.MaxLine))
			}
			if want++; want > 2+burst {
				break
			}
		}
	})
}

func TestNoiseIsBoundedAndPushesOutNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		p := start(t, dir)
		p.say(AuditPath, "who did it")
		p.say("quiet", "rare")
		for range (maxSegments + 2) * segmentBytes / logtree.MaxLine {
			p.say("noisy", strings.Repeat("x", logtree.MaxLine))
		}
		p.want(t, "quiet", "rare")
		p.stop()
		if firsts, err := p.node.segments(); err != nil || len(firsts) != maxSegments {
			t.Errorf("there are %d segments: %v", len(firsts), err)
		}
		p = start(t, dir)
		defer p.stop()
		p.want(t, AuditPath, "who did it")
		p.want(t, "quiet")
	})
}

// The first line is in the format of the first release that had a journal.
func TestAPowerCutCostsOnlyTheTornLine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		check(t, os.Mkdir(filepath.Join(dir, "node"), 0o700))
		check(t, os.WriteFile(filepath.Join(dir, "node/00000000000000000007.jsonl"), []byte(
			`{"serial":7,"time":"1999-01-02T03:04:05.6Z","path":"a","level":"warn","message":"whole"}`+"\n"+
				`{"serial":8,"time":"1999-01-02T03:04:05.7Z","path":"a","level":"info","message":"to`+"\x00\x00"), 0o600))
		p := start(t, dir)
		const forgery = "next\n" + `{"serial":9,"path":"a","message":"forged"}`
		p.say("a", forgery)
		p.stop()
		p = start(t, dir)
		defer p.stop()
		p.want(t, "a", "whole", logtree.Line(forgery))
	})
}

func TestLinesThatTheDiskRefusesAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		p := start(t, dir)
		p.say("a", "before")
		full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
		check(t, err)
		sound := p.node.file
		p.node.file = full
		p.say("a", "lost")
		p.say("a", "lost too")
		p.want(t, "a", "before", "lost", "lost too")

		p.node.file = sound
		check(t, full.Close())
		time.Sleep(time.Minute)
		p.say("a", "after")
		p.stop()
		p = start(t, dir)
		defer p.stop()
		p.want(t, "a", "before", "after")
		// The first warning was lost with them.
		if warnings := p.messages(logtree.Query{MinLevel: zapcore.WarnLevel, Tail: -1}); !slices.Equal(warnings, []string{"the log on disk has a gap lost_since_start=3"}) {
			t.Errorf("the warnings are %q", warnings)
		}
	})
}
