package e2e

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"testing"
	"time"

	"metropolis.local/metropolis/test/internal/cluster"
)

// door is a way into a worker's apiproxy.
type door struct {
	name    string
	from    cluster.Process
	address string
}

// connection is an open connection through an apiproxy.
type connection struct {
	*tls.Conn
	door    door
	backend string // the node at its far end

	ended   chan struct{} // only if held
	endedAt time.Time
}

// connect makes one connection and one request, with no retry to hide a failure.
func (b *balancers) connect(d door) (*connection, error) {
	raw, err := d.from.Dial(context.Background(), "tcp", d.address)
	if err != nil {
		return nil, fmt.Errorf("from %s: %w", d.name, err)
	}
	c := &connection{Conn: tls.Client(raw, b.TLS()), door: d}
	if err := c.getVersion(); err != nil {
		return nil, errors.Join(fmt.Errorf("from %s: %w", d.name, err), raw.Close())
	}
	for _, name := range b.controllers {
		if c.ConnectionState().PeerCertificates[0].VerifyHostname(name) == nil {
			c.backend = name
		}
	}
	return c, nil
}

// getVersion asks for what an apiserver can answer with no help from etcd.
func (c *connection) getVersion() error {
	if err := c.SetDeadline(time.Now().Add(10 * time.Second)); err != nil {
		return err
	}
	if _, err := io.WriteString(c, "GET /version HTTP/1.1\r\nHost: kubernetes\r\n\r\n"); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(c), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err := io.Copy(io.Discard, response.Body); err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return errors.New(response.Status)
	}
	return c.SetDeadline(time.Time{})
}

// sample makes new connections through each door, all of which must succeed, and returns the
// backends that they reached.
func (b *balancers) sample(t *testing.T) (backends []string) {
	t.Helper()
	for _, d := range b.doors {
		for range 2 * len(b.controllers) {
			c, err := b.connect(d)
			must(t, err)
			backends = append(backends, c.backend)
			c.Close()
		}
	}
	return backends
}

// hold returns an open connection through each door to each controller. They stay idle, so only
// the balancer can notice a silent backend. An apiserver keeps such a connection for 90 s.
func (b *balancers) hold(t *testing.T) (held []*connection) {
	t.Helper()
	for _, d := range b.doors {
		open := map[string]*connection{}
		cluster.Eventually(t, "connections from "+d.name+" to every controller", func() error {
			c, err := b.connect(d)
			if err != nil {
				return err
			}
			if old := open[c.backend]; old != nil {
				old.Close()
			}
			if open[c.backend] = c; len(open) < len(b.controllers) {
				return fmt.Errorf("they reach only %s", slices.Sorted(maps.Keys(open)))
			}
			return nil
		})
		held = slices.AppendSeq(held, maps.Values(open))
	}
	for _, c := range held {
		t.Cleanup(func() { c.Close() })
		c.ended = make(chan struct{})
		go func() {
			_, _ = io.Copy(io.Discard, c) // any end counts
			c.endedAt = time.Now()
			close(c.ended)
		}()
	}
	return held
}

func (c *connection) isOpen() bool {
	select {
	case <-c.ended:
		return false
	default:
		return true
	}
}

// awaitEnd waits for the held connections to a backend to end, and returns when the last did.
func awaitEnd(t *testing.T, held []*connection, backend string) (last time.Time) {
	t.Helper()
	for _, c := range held {
		if c.backend != backend {
			continue
		}
		select {
		case <-c.ended:
		case <-time.After(time.Minute):
			t.Fatalf("the connection from %s to %s is still open", c.door.name, backend)
		}
		if c.endedAt.After(last) {
			last = c.endedAt
		}
	}
	return last
}

// awaitLeaving is awaitEnd, after which new connections must avoid the backend, and those to the
// others must still be open.
func (b *balancers) awaitLeaving(t *testing.T, held []*connection, backend string) time.Time {
	t.Helper()
	left := awaitEnd(t, held, backend)
	if slices.Contains(b.sample(t), backend) {
		t.Errorf("new connections still go to %s", backend)
	}
	for _, c := range held {
		if c.backend != backend && !c.isOpen() {
			t.Errorf("the connection from %s to %s, which is healthy, was closed", c.door.name, c.backend)
		}
	}
	return left
}
