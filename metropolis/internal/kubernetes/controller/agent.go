package controller

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/pkg/event"
)

const (
	callTimeout  = 20 * time.Second
	fieldManager = "metropolis"
)

// An agent is this process as a client of the local components.
type agent struct {
	http    *http.Client
	typed   kubernetes.Interface
	dynamic dynamic.Interface
}

func newAgent(files credentials.Files) (*agent, error) {
	config := files.RESTConfig(localURL(ports.APIServer))
	a := &agent{}
	var err error
	if a.http, err = rest.HTTPClientFor(config); err != nil {
		return nil, fmt.Errorf("loading the agent's credentials: %w", err)
	}
	if a.typed, err = kubernetes.NewForConfigAndClient(config, a.http); err != nil {
		return nil, err
	}
	if a.dynamic, err = dynamic.NewForConfigAndClient(config, a.http); err != nil {
		return nil, err
	}
	return a, nil
}

// probeAPIServer returns a check of readiness, which sets answering once requests are admitted.
func (a *agent) probeAPIServer(answering *event.Value[struct{}]) func(context.Context) error {
	url := localURL(ports.APIServer) + "/readyz"
	return func(ctx context.Context) error {
		// Only /readyz itself is exempt from the apiserver's queues.
		if _, known := answering.Lookup(); !known {
			if err := a.probe(url + "/informer-sync")(ctx); err != nil {
				return err
			}
			answering.Set(struct{}{})
		}
		return a.probe(url)(ctx)
	}
}

// probe returns a check of a health endpoint. Its error names the checks that fail.
func (a *agent) probe(url string) func(context.Context) error {
	return func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return err
		}
		response, err := a.http.Do(request)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		body, err := io.ReadAll(io.LimitReader(response.Body, 16<<10))
		if err != nil || response.StatusCode == http.StatusOK {
			return err
		}
		causes := []string{response.Status}
		for line := range strings.Lines(string(body)) {
			if failure, ok := strings.CutPrefix(line, "[-]"); ok {
				check, _, _ := strings.Cut(failure, " ")
				causes = append(causes, check)
			}
		}
		return errors.New(strings.Join(causes, ", "))
	}
}
