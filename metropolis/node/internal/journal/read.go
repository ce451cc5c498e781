package journal

import (
	"context"
	"iter"
	"slices"
	"time"

	"go.uber.org/zap/zapcore"

	"metropolis.local/pkg/logtree"
)

// Read is the tree's Read, with what is on disk too. It holds one segment of each shelf at a time. Where the
// disk fails, a warning stands for what is missing.
func (j *Journal) Read(ctx context.Context, q logtree.Query) iter.Seq[logtree.Entry] {
	return j.read(ctx, search{Query: q})
}

// LastEarlierSerial waits for Run to find the last serial of the node processes before this one.
func (j *Journal) LastEarlierSerial(ctx context.Context) (uint64, error) {
	return j.base.Await(ctx, nil)
}

// After yields every line that is kept after a serial, and then the new ones, until ctx ends. A reader that
// falls behind is served from the disk. Where lines are gone, the serials jump. Run must have begun.
func (j *Journal) After(ctx context.Context, serial uint64) iter.Seq[logtree.Entry] {
	return func(yield func(logtree.Entry) bool) {
		for ctx.Err() == nil {
			s := search{Query: logtree.Query{MinLevel: zapcore.DebugLevel, Tail: -1, Follow: true}, from: serial + 1, lossless: true}
			for e := range j.read(ctx, s) {
				if e.Serial > serial {
					if serial = e.Serial; !yield(e) {
						return
					}
				}
			}
		}
	}
}

func (j *Journal) read(ctx context.Context, s search) iter.Seq[logtree.Entry] {
	return func(yield func(logtree.Entry) bool) {
		memory := j.tree.Subscribe(s.Query)
		defer memory.Close()
		base, known := j.base.Lookup()
		for i := range memory.Past {
			memory.Past[i].Serial += base
		}
		past := slices.Values(memory.Past)
		if s.to = base + memory.Written; known && s.Tail != 0 {
			past = j.past(ctx, s, memory.Past)
		}
		for e := range past {
			if ctx.Err() != nil || !yield(e) {
				return
			}
		}
		for e := range memory.Later(ctx) {
			if e.Serial != 0 {
				e.Serial += base
			} else if s.lossless {
				return
			}
			if !yield(e) {
				return
			}
		}
	}
}

// past returns what s selects of the disk and of recent, which is what the tree still has.
func (j *Journal) past(ctx context.Context, s search, recent []logtree.Entry) iter.Seq[logtree.Entry] {
	if j.diskHangs() && !s.lossless {
		return slices.Values(slices.Insert(recent, 0, warning(s.Query, "the disk hangs")))
	}
	if s.Tail > 0 {
		serials := slices.Concat(s.lastSerials(ctx, &j.node), s.lastSerials(ctx, &j.audit))
		for _, e := range recent {
			serials = append(serials, e.Serial)
		}
		slices.Sort(serials)
		if serials = slices.Compact(serials); len(serials) > s.Tail {
			s.from = serials[len(serials)-s.Tail]
		}
	}
	recent = slices.DeleteFunc(recent, func(e logtree.Entry) bool { return e.Serial < s.from })
	return merge(slices.Values(recent), merge(s.entries(ctx, &j.node), s.entries(ctx, &j.audit)))
}

// A search is a query, between two serials.
type search struct {
	logtree.Query
	from, to uint64
	// lossless waits for a disk that hangs, and ends a follower that has missed lines. Others get a warning.
	lossless bool
}

func (s search) load(shelf *shelf, first uint64) ([]logtree.Entry, error) {
	entries, err := shelf.load(first, s.Path)
	return slices.DeleteFunc(entries, func(e logtree.Entry) bool { return e.Serial < s.from || e.Serial > s.to || !s.Selects(e) }), err
}

// lastSerials returns those of a shelf's last Tail matches, at least. It leaves errors for entries to tell.
func (s search) lastSerials(ctx context.Context, shelf *shelf) (serials []uint64) {
	firsts, _ := shelf.segments()
	for _, first := range slices.Backward(firsts) {
		if len(serials) >= s.Tail || ctx.Err() != nil {
			break
		}
		entries, _ := s.load(shelf, first)
		for _, e := range entries {
			serials = append(serials, e.Serial)
		}
	}
	return serials
}

func (s search) entries(ctx context.Context, shelf *shelf) iter.Seq[logtree.Entry] {
	return func(yield func(logtree.Entry) bool) {
		firsts, err := shelf.segments()
		if err != nil && !yield(warning(s.Query, err.Error())) {
			return
		}
		for i, first := range firsts {
			if ctx.Err() != nil || i+1 < len(firsts) && firsts[i+1] <= s.from {
				continue
			}
			entries, err := s.load(shelf, first)
			if err != nil {
				entries = append(entries, warning(s.Query, err.Error()))
			}
			for _, e := range entries {
				if !yield(e) {
					return
				}
			}
		}
	}
}

func warning(q logtree.Query, cause string) logtree.Entry {
	return logtree.Entry{Time: time.Now(), Path: q.Path, Level: zapcore.WarnLevel, Message: "earlier lines are missing: " + logtree.Line(cause)}
}

// merge puts two sequences that are in order into one, and an entry that both have into it once.
func merge(a, b iter.Seq[logtree.Entry]) iter.Seq[logtree.Entry] {
	return func(yield func(logtree.Entry) bool) {
		next, stop := iter.Pull(b)
		defer stop()
		other, more := next()
		for e := range a {
			for ; more && other.Serial <= e.Serial; other, more = next() {
				if other.Serial < e.Serial && !yield(other) {
					return
				}
			}
			if !yield(e) {
				return
			}
		}
		for ; more && yield(other); other, more = next() {
		}
	}
}
