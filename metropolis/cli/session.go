package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// maxDeleted bounds how many deleted nodes a context remembers.
	maxDeleted = 64
	// maxAsked bounds how many nodes are asked at once where the curators are.
	maxAsked = 16
)

// session is one command's connection to a cluster. What it learns of the cluster's nodes goes
// back into the context. It is safe for concurrent use.
type session struct {
	env   *environment
	store contexts.Store
	name  string
	creds client.Credentials
	api   *client.Client

	mu     sync.Mutex // guards memory
	memory contexts.Memory
}

// connect opens a session with the context that --context names, or else the current one.
func (e *environment) connect(ctx context.Context) (*session, error) {
	store, err := contexts.DefaultStore()
	if err != nil {
		return nil, err
	}
	name := cmp.Or(e.contextName, store.Current())
	if name == "" {
		return nil, errors.New("no context is in use: start a cluster with `metroctl local up`, or see `metroctl context --help`")
	}
	if err := e.firstContact(ctx, store, name); err != nil {
		return nil, err
	}
	return e.connectTo(name)
}

// connectTo opens a session with a saved context. Nothing is dialled until it is needed.
func (e *environment) connectTo(name string) (*session, error) {
	store, err := contexts.DefaultStore()
	if err != nil {
		return nil, err
	}
	c, err := store.Load(name)
	if err != nil {
		return nil, err
	}
	endpoints := c.Endpoints
	if len(e.endpoints) > 0 {
		endpoints = e.endpoints
	}
	api, err := client.New(c.Credentials, endpoints...)
	if err != nil {
		return nil, fmt.Errorf("context %s: %w; name a curator with --endpoints", name, err)
	}
	api.RequireEpoch(c.Epoch)
	return &session{env: e, store: store, name: name, creds: c.Credentials, api: api, memory: c.Memory}, nil
}

func (s *session) close() {
	_ = s.api.Close()
}

// withSession makes a command's body of a function that needs the cluster. The function's context
// ends after --timeout, else after fallback, or if both are zero, never.
func (e *environment) withSession(fallback time.Duration, body func(context.Context, *session, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		s, err := e.connect(cmd.Context())
		if err != nil {
			return err
		}
		defer s.close()
		ctx := cmd.Context()
		if e.timeout != 0 || fallback != 0 {
			var cancel context.CancelFunc
			ctx, cancel = e.limit(ctx, fallback)
			defer cancel()
		}
		return body(ctx, s, args)
	}
}

// await is environment.await, and looks for the curators elsewhere whenever none is available.
func (s *session) await(ctx context.Context, what string, try func(context.Context) error) error {
	return s.env.await(ctx, what, func(attempt context.Context) error {
		err := try(attempt)
		if status.Code(err) == codes.Unavailable && len(s.env.endpoints) == 0 {
			s.askNodesForCurators(attempt)
		}
		if s.api.Epoch() > s.remembered().Epoch {
			s.remember(func(*contexts.Memory) {})
		}
		return err
	})
}

// call makes a call to a curator, and repeats it through elections until ctx ends.
func call[Request, Reply any](ctx context.Context, s *session, method func(context.Context, Request, ...grpc.CallOption) (Reply, error), request Request) (reply Reply, err error) {
	err = s.await(ctx, "the cluster to answer", func(ctx context.Context) (err error) {
		reply, err = method(ctx, request)
		return err
	})
	return reply, err
}

// cluster describes the cluster, and repeats the call through elections until ctx ends.
func (s *session) cluster(ctx context.Context) (*pb.GetClusterResponse, error) {
	return call(ctx, s, s.api.GetCluster, &pb.GetClusterRequest{})
}

// nodes lists all nodes, and repeats the call through elections until ctx ends.
func (s *session) nodes(ctx context.Context) (nodes []*pb.Node, err error) {
	err = s.await(ctx, "the cluster to answer", func(ctx context.Context) (err error) {
		nodes, err = s.refresh(ctx)
		return err
	})
	return nodes, err
}

// refresh lists all nodes in one attempt, and remembers them.
func (s *session) refresh(ctx context.Context) ([]*pb.Node, error) {
	nodes, err := s.api.Nodes(ctx, "")
	if err != nil {
		return nil, err
	}
	s.rememberNodes(nodes)
	return nodes, nil
}

func (s *session) rememberNodes(nodes []*pb.Node) {
	var members []string
	listed := map[string]bool{}
	for _, node := range nodes {
		listed[node.GetId()] = true
		if address := node.GetStatus().GetExternalAddress(); address != "" && (node.GetSeat() != nil || holds(node, consensusMember)) {
			members = append(members, address)
		}
	}
	s.remember(func(m *contexts.Memory) {
		m.Deleted = slices.DeleteFunc(slices.Concat(m.Nodes, m.Deleted), func(old contexts.Node) bool { return listed[old.ID] })
		m.Deleted = m.Deleted[:min(len(m.Deleted), maxDeleted)]
		m.Nodes = summarize(nodes)
		// An endpoint that is more than an IP address came from the operator, and may be the only
		// way in through a NAT.
		if len(members) > 0 {
			m.Endpoints = append(slices.DeleteFunc(slices.Clone(m.Endpoints), isIP), members...)
		}
	})
}

// glance refreshes what is remembered if a curator answers promptly.
func (s *session) glance(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, glanceTimeout)
	defer cancel()
	_, _ = s.refresh(ctx)
}

// askNodesForCurators finds a control plane that has moved since the context was last used.
func (s *session) askNodesForCurators(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, glanceTimeout/2)
	defer cancel()
	known := s.remembered().Nodes
	var wg sync.WaitGroup
	for _, node := range known[:min(len(known), maxAsked)] {
		wg.Go(func() {
			reply, err := s.nodeStatus(ctx, node)
			if err != nil {
				return
			}
			s.remember(func(m *contexts.Memory) {
				for _, member := range reply.GetBackends().GetMembers() {
					if isIP(member.GetAddress()) {
						m.Endpoints = append(slices.Clip(m.Endpoints), member.GetAddress())
					}
				}
			})
		})
	}
	wg.Wait()
}

func (s *session) remembered() contexts.Memory {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.memory
}

// remember applies a change, which must not write to the slices that it is given. It also
// notes the latest epoch that a curator has shown.
func (s *session) remember(change func(*contexts.Memory)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.memory
	change(&m)
	s.api.RequireEpoch(m.Epoch)
	m.Epoch = s.api.Epoch()
	m.Endpoints = slices.Compact(slices.Sorted(slices.Values(m.Endpoints)))
	if len(m.Deleted) == 0 {
		m.Deleted = nil
	}
	if reflect.DeepEqual(m, s.memory) {
		return
	}
	s.memory = m
	err := s.store.Remember(s.name, m)
	if len(s.env.endpoints) == 0 {
		err = errors.Join(err, s.api.SetEndpoints(m.Endpoints...))
	}
	if err != nil {
		s.env.warnf("cannot remember the cluster's addresses: %v", err)
	}
}

func summarize(nodes []*pb.Node) []contexts.Node {
	var summaries []contexts.Node
	for _, node := range nodes {
		summaries = append(summaries, contexts.Node{
			ID:         node.GetId(),
			Name:       node.GetName(),
			Address:    node.GetStatus().GetExternalAddress(),
			Controller: holds(node, kubernetesController),
		})
	}
	return summaries
}
