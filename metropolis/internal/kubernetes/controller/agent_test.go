package controller

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"metropolis.local/pkg/event"
)

func agentFor(t *testing.T, handler http.HandlerFunc) (*agent, string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	client, err := dynamic.NewForConfigAndClient(&rest.Config{Host: server.URL, QPS: -1}, server.Client())
	check(t, err)
	return &agent{http: server.Client(), dynamic: client}, server.URL
}

func TestProbeNamesWhatFails(t *testing.T) {
	a, url := agentFor(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/readyz" {
			http.Error(w, "[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed", http.StatusInternalServerError)
		}
	})
	check(t, a.probe(url+"/livez")(t.Context()))
	if got, want := fmt.Sprint(a.probe(url+"/readyz")(t.Context())), "500 Internal Server Error, etcd"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestBuiltinsAreAppliedOverARebinding(t *testing.T) {
	requests := make(chan string, 100)
	a, _ := agentFor(t, func(w http.ResponseWriter, r *http.Request) {
		first := len(requests) == 0
		requests <- r.Method + " " + strings.TrimPrefix(r.URL.Path, "/apis/")
		w.Header().Set("Content-Type", "application/json")
		if first {
			w.WriteHeader(http.StatusUnprocessableEntity)
			_, _ = io.WriteString(w, `{"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": "Invalid",
				"details": {"causes": [{"reason": "FieldValueInvalid", "field": "roleRef"}]}}`)
			return
		}
		// An HTTP/1 server closes the request's body once the answer has begun.
		object, _ := io.ReadAll(r.Body)
		_, _ = w.Write(object)
	})
	var roster event.Value[nodesByID]
	roster.Set(nodesByID{"old": {NeedsLeases: true}})
	start(t, func(ctx context.Context) error { return a.keepObjects(ctx, &roster) })

	var got []string
	for len(requests) > 0 {
		got = append(got, <-requests)
	}
	const admins = "rbac.authorization.k8s.io/v1/clusterrolebindings/metropolis:admins"
	if len(got) != len(objectsOf(true))+2 {
		t.Fatalf("%d objects took these requests: %q", len(objectsOf(true)), got)
	}
	if diff := cmp.Diff([]string{"PATCH " + admins, "DELETE " + admins, "PATCH " + admins}, got[:3]); diff != "" {
		t.Errorf("requests (-want +got):\n%s", diff)
	}
}

func TestOnlyAChangedBuiltinIsAppliedAgain(t *testing.T) {
	for _, c := range []struct{ name, stored, want string }{
		{"unchanged", "7", "GET"},
		{"edited", "8", "GET PATCH"},
		{"deleted", "", "GET PATCH"},
	} {
		methods := make(chan string, 10)
		a, _ := agentFor(t, func(w http.ResponseWriter, r *http.Request) {
			methods <- r.Method
			version := c.stored
			if r.Method == http.MethodPatch {
				version = "9"
			}
			if version == "" {
				http.NotFound(w, r)
				return
			}
			w.Header().Set("Content-Type", "application/json")
			_, _ = fmt.Fprintf(w, `{"apiVersion": "v1", "kind": "Any", "metadata": {"resourceVersion": %q}}`, version)
		})
		version, err := a.repair(t.Context(), objectsOf(true)[0], "7")
		check(t, err)
		got := <-methods
		for len(methods) > 0 {
			got += " " + <-methods
		}
		if got != c.want || (version == "9") != strings.Contains(c.want, "PATCH") {
			t.Errorf("%s: asked %q and now knows version %s, want %q", c.name, got, version, c.want)
		}
	}
}
