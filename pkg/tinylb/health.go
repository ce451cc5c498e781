package tinylb

import (
	"strings"
	"time"
)

// health is what a backend's probes have shown. The zero value is a backend
// that has not been probed.
type health struct {
	// err, began and ended describe the latest probe.
	err          error
	began, ended time.Time
	// streak counts the probes in a row that have all passed or all failed,
	// and since is when the first of them began.
	streak int
	since  time.Time
	// lagged is when the latest slow probe ended.
	lagged time.Time
}

// slowProbe is far longer than a backend that is not in trouble takes to answer.
const slowProbe = 250 * time.Millisecond

func (h health) passing() bool { return h.streak > 0 && h.err == nil }
func (h health) failing() bool { return h.err != nil }

// after returns the health that follows from one more probe.
func (h health) after(began, ended time.Time, err error) health {
	next := health{err: err, began: began, ended: ended, streak: 1, since: began, lagged: h.lagged}
	if ended.Sub(began) >= slowProbe {
		next.lagged = ended
	}
	if h.streak > 0 && h.failing() == next.failing() {
		next.streak, next.since = h.streak+1, h.since
	}
	return next
}

// outlastedBy reports whether h has failed repeatedly through a whole period
// of patience in which the witness passed. Backends that fail together never
// meet this, even if one is a little earlier to fail or later to recover.
func (h health) outlastedBy(witness health, patience time.Duration) bool {
	if !h.failing() || h.streak < 2 || !witness.passing() {
		return false
	}
	start := h.since
	if witness.since.After(start) {
		start = witness.since
	}
	if witness.lagged.After(start) {
		// The witness may have had the same trouble, just short of a timeout.
		patience += patience / 2
	}
	return h.ended.Sub(start) >= patience && witness.began.Sub(start) >= patience
}

func (h health) String() string {
	switch {
	case h.passing():
		return "healthy"
	case h.failing():
		cause, _, _ := strings.Cut(h.err.Error(), "\n")
		return "failing (" + cause + ")"
	default:
		return "unchecked"
	}
}
