package summary

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"metropolis.local/pkg/supervisor"
)

const (
	// The summary has the second virtual terminal. The first keeps the log, and is shown when the node stops.
	logTerminal, summaryTerminal = 1, 2
	vtActivate                   = 0x5606

	// redrawInterval wipes off what the kernel has printed meanwhile.
	redrawInterval = 10 * time.Second
	labelWidth     = 12
)

// Screen returns the service that keeps the summary on the machine's screen, if it has one.
func Screen(summarize func() Summary) supervisor.Service {
	return func(ctx context.Context) error {
		// Not an os.File, which would wait for as long as Scroll Lock is on.
		fd, err := unix.Open(fmt.Sprint("/dev/tty", summaryTerminal), unix.O_WRONLY|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			supervisor.Note(ctx, "there is no screen: "+err.Error())
			return nil
		}
		defer func() {
			_ = unix.IoctlSetInt(fd, vtActivate, logTerminal)
			_ = unix.Close(fd)
		}()
		if err := unix.IoctlSetInt(fd, vtActivate, summaryTerminal); err != nil {
			return fmt.Errorf("switching the screen: %w", err)
		}
		var last string
		var drawn time.Time
		return poll(ctx, func() {
			size, err := unix.IoctlGetWinsize(fd, unix.TIOCGWINSZ)
			if err != nil {
				return
			}
			if page := summarize().page(int(size.Col), int(size.Row)); page != last || time.Since(drawn) > redrawInterval {
				_, _ = unix.Write(fd, []byte(page)) // The next one mends a short write.
				last, drawn = page, time.Now()
			}
		})
	}
}

// page draws over the whole screen, which does not flicker as clearing it first would.
func (s Summary) page(columns, rows int) string {
	lines := []string{"", " \x1b[1mMetropolis\x1b[0m", ""}
	for _, f := range s.fields() {
		label := f.key
		items := f.shown()
		if items == nil {
			items = []string{"-"}
		}
		for _, item := range items {
			for part := range slices.Chunk([]byte(item), max(1, columns-labelWidth-1)) {
				lines = append(lines, fmt.Sprintf(" %-*s%s", labelWidth-1, label, part))
				label = ""
			}
		}
	}
	lines = append(lines, "", " There is no login. Use: metroctl --endpoints "+cmp.Or(s.Endpoint, "ADDRESS"))
	const hideCursor, home, eraseLine, eraseRest = "\x1b[?25l", "\x1b[H", "\x1b[K", "\x1b[J"
	return hideCursor + home + strings.Join(lines[:min(len(lines), rows)], eraseLine+"\r\n") + eraseRest
}
