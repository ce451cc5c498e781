// Package connections lets a controller close the connections of those whom its apiserver refuses.
//
//	client ─► Tracker.Listener ─► Tracker.Handler ─► authentication ─► authorizer ─► a watch or an exec
//	                  ▲
//	                  └── a UNIX socket ◄── CloseRefused, in the node process
//
// Kubernetes authorizes a request once, so a stream would outlive a revocation. A certificate holds for
// a whole connection, and closing that ends every kind of stream, and nobody else's.
//
// A connection is listed before its first request is authorized. So a request that was let in before
// a refusal is on a connection that the next CloseRefused finds.
package connections

import (
	"encoding/json"
	"net"
	"net/http"
	"slices"
	"sync"

	"metropolis.local/metropolis/internal/storage"
)

// Socket is where a node's Tracker serves.
const Socket = storage.RunDir + "/controller/connections.sock"

// A Tracker runs in the apiserver. The zero value has no connections.
type Tracker struct {
	mu sync.Mutex // guards all below, and each connection's listing
	// open is keyed by each connection's own value of LocalAddr, which its requests carry.
	open   map[net.Addr]*connection
	lastID uint64
}

// A listing is a connection whose client has shown a certificate, and the groups that this claims.
type listing struct {
	ID     uint64   `json:"id"`
	Groups []string `json:"groups"`
}

type connection struct {
	net.Conn
	tracker *Tracker
	listing listing
}

func (c *connection) Close() error {
	err := c.Conn.Close()
	c.tracker.mu.Lock()
	defer c.tracker.mu.Unlock()
	delete(c.tracker.open, c.LocalAddr())
	return err
}

type listener struct {
	net.Listener
	tracker *Tracker
}

// Listener returns a TCP listener whose connections t tracks.
func (t *Tracker) Listener(l net.Listener) net.Listener { return listener{l, t} }

func (l listener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	t := l.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open == nil {
		t.open = map[net.Addr]*connection{}
	}
	t.lastID++
	c := &connection{Conn: accepted, tracker: t, listing: listing{ID: t.lastID}}
	t.open[c.LocalAddr()] = c
	return c, nil
}

// Handler notes whose connection each request came on. The certificate is not verified yet, but a
// false one can get only its own connection closed.
func (t *Tracker) Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
			address, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
			t.mu.Lock()
			if c := t.open[address]; c != nil {
				c.listing.Groups = r.TLS.PeerCertificates[0].Subject.Organization
			}
			t.mu.Unlock()
		}
		next.ServeHTTP(w, r)
	})
}

// Serve answers CloseRefused until l fails. Whoever can reach l can close any connection.
func (t *Tracker) Serve(l net.Listener) error {
	routes := http.NewServeMux()
	routes.HandleFunc("GET /", t.list)
	routes.HandleFunc("DELETE /", t.close)
	return http.Serve(l, routes)
}

func (t *Tracker) list(w http.ResponseWriter, _ *http.Request) {
	var listings []listing
	t.mu.Lock()
	for _, c := range t.open {
		if c.listing.Groups != nil {
			listings = append(listings, c.listing)
		}
	}
	t.mu.Unlock()
	_ = json.NewEncoder(w).Encode(listings) // If this does not arrive, the caller fails.
}

func (t *Tracker) close(w http.ResponseWriter, r *http.Request) {
	var ids []uint64
	if err := json.NewDecoder(r.Body).Decode(&ids); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	var doomed []*connection
	t.mu.Lock()
	for _, c := range t.open {
		if slices.Contains(ids, c.listing.ID) {
			doomed = append(doomed, c)
		}
	}
	t.mu.Unlock()
	for _, c := range doomed {
		_ = c.Close() // It fails only if it was closed already.
	}
}
