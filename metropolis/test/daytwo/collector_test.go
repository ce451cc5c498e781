package daytwo

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	"metropolis.local/metropolis/test/internal/cluster"
)

// collector takes OTLP on the cluster's bridge, and keeps the requests.
type collector struct {
	*httptest.Server
	mu       sync.Mutex // guards requests
	requests [][]byte
}

func startCollector(t *testing.T, c *cluster.Cluster) *collector {
	col := &collector{}
	col.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		col.mu.Lock()
		defer col.mu.Unlock()
		col.requests = append(col.requests, body)
	}))
	must(t, col.Listener.Close())
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: c.BridgeAddress(t)})
	must(t, err)
	col.Listener = listener
	col.Start()
	t.Cleanup(col.Close)
	return col
}

func (col *collector) await(t *testing.T, node, text string) {
	t.Helper()
	cluster.Eventually(t, node+" to ship "+text, func() error {
		col.mu.Lock()
		defer col.mu.Unlock()
		if !slices.ContainsFunc(col.requests, func(body []byte) bool {
			return bytes.Contains(body, []byte(node)) && bytes.Contains(body, []byte(text))
		}) {
			return errors.New("it has not")
		}
		return nil
	})
}
