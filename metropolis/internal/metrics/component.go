package metrics

import (
	"context"
	"fmt"
	"io"
	"net/http"

	"metropolis.local/pkg/supervisor"
)

// Component is a program on this node that has metrics of its own.
type Component struct {
	// Name is the last part of its path, /metrics/NAME.
	Name string
	// URL is all that a scraper can have Transport fetch.
	URL       string
	Transport http.RoundTripper
}

// PassOn serves a component's metrics for as long as this run of the calling service lasts.
func PassOn(ctx context.Context, c Component) { supervisor.Offer(ctx, c) }

func (s *Server) serveComponent(w http.ResponseWriter, r *http.Request) {
	name := r.PathValue("component")
	for _, c := range supervisor.Offers[Component](s.Tree) {
		if c.Name == name {
			if err := c.relay(w, r); err != nil {
				http.Error(w, fmt.Sprintf("%s gives no metrics: %v", name, err), http.StatusBadGateway)
			}
			return
		}
	}
	http.Error(w, fmt.Sprintf("this node runs no %.64q", name), http.StatusNotFound)
}

// relay asks with the node's own rights, so of the scraper's request it keeps only the choice of
// format. httputil.ReverseProxy would keep the rest too, such as Kubernetes' Impersonate headers.
func (c Component) relay(w http.ResponseWriter, r *http.Request) error {
	request, err := http.NewRequestWithContext(r.Context(), http.MethodGet, c.URL, nil)
	if err != nil {
		return err
	}
	copyHeaders(request.Header, r.Header, "Accept", "Accept-Encoding")
	response, err := c.Transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("it answers %s", response.Status)
	}
	copyHeaders(w.Header(), response.Header, "Content-Type", "Content-Encoding")
	if _, err := io.Copy(w, response.Body); err != nil {
		panic(http.ErrAbortHandler) // Half a page must not pass for a whole one.
	}
	return nil
}

func copyHeaders(to, from http.Header, names ...string) {
	for _, name := range names {
		for _, value := range from.Values(name) {
			to.Add(name, value)
		}
	}
}
