// Package confine keeps an operator from becoming an admin through Kubernetes.
//
//	request ─► Authorize ─► RBAC: Roles ─► Admit ─► etcd
//	           where        what kind      what content
//
// RBAC lets operators run workloads in every namespace, and can say no more. Authorize takes back
// each namespace that holds something stronger than an operator: there, a shell, a Secret or the
// script in a ConfigMap would lead to it. Admit keeps them from making such a thing themselves.
// A developer is an operator whom AuthorizeDeveloper also keeps within some namespaces.
package confine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/client-go/kubernetes"

	"metropolis.local/metropolis/internal/kubernetes/informercache"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
)

// surveyTimeout is how long a request waits for Run. The apiserver waits 10 s for its webhooks.
const surveyTimeout = 8 * time.Second

// Confiner judges operators' requests. It refuses all but plain reads while Run does not run.
type Confiner struct {
	survey event.Value[*survey]
}

// Run is the service that follows the objects on which the judgements depend.
func (c *Confiner) Run(ctx context.Context, client kubernetes.Interface) error {
	var caches informercache.Group
	defer caches.Close()
	s, err := newSurvey(ctx, &caches, client)
	if err != nil {
		return err
	}
	c.survey.Set(s)
	defer c.survey.Set(nil)
	return supervisor.Wait(ctx)
}

func (c *Confiner) await(ctx context.Context) (*survey, error) {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	s, err := c.survey.Await(ctx, func(s *survey) bool { return s != nil })
	if err != nil {
		return nil, errors.New("this controller has yet to learn which namespaces are open to operators: try again")
	}
	return s, nil
}

// Authorize says why an operator may not make a request, whatever RBAC grants.
func (c *Confiner) Authorize(ctx context.Context, r *authorizationv1.ResourceAttributes) error {
	switch {
	case r == nil, isPlainRead(r):
		return nil
	// A drain must be able to move any pod.
	case isEviction(r):
		return nil
	case r.Namespace == "" && isSecrets(r):
		return errors.New("an operator may read Secrets in one namespace at a time")
	case r.Namespace == "":
		return nil
	}
	s, err := c.await(ctx)
	if err != nil {
		return err
	}
	return s.checkOpen(r.Namespace)
}

// isPlainRead reports whether a request asks for no more than a viewer could. Over a WebSocket,
// the verb of an exec is get too.
func isPlainRead(r *authorizationv1.ResourceAttributes) bool {
	return slices.Contains([]string{"get", "list", "watch"}, r.Verb) && !isSecrets(r) &&
		slices.Contains([]string{"", "status", "scale", "log"}, r.Subresource)
}

func isEviction(r *authorizationv1.ResourceAttributes) bool {
	return r.Group == "" && r.Resource == "pods" && r.Subresource == "eviction"
}

func isSecrets(r *authorizationv1.ResourceAttributes) bool {
	return r.Group == "" && r.Resource == "secrets"
}

func (s *survey) checkOpen(namespace string) error {
	if reason := s.whyClosed(namespace); reason != "" {
		return fmt.Errorf("namespace %s is closed to operators, since %s", namespace, reason)
	}
	return nil
}
