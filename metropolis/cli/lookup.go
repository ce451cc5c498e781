package cli

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"metropolis.local/metropolis/cli/internal/contexts"
	pb "metropolis.local/proto/metropolis/v1"
)

const idPrefix = "metropolis-"

var (
	errUnknownNode = errors.New("no such node")
	errDeletedNode = errors.New("the node has been deleted")
)

// lookup finds the node that text means: a name, an ID, an address, or a unique prefix of a name
// or an ID.
func lookup(m contexts.Memory, text string) (contexts.Node, error) {
	exact := func(n contexts.Node) bool { return text == n.Name || text == n.ID }
	matching := func(match func(contexts.Node) bool) []contexts.Node {
		return slices.DeleteFunc(slices.Clone(m.Nodes), func(n contexts.Node) bool { return text == "" || !match(n) })
	}
	found := matching(func(n contexts.Node) bool { return exact(n) || text == n.Address })
	if len(found) == 0 {
		// A command that is run again must not move on to another node.
		if i := slices.IndexFunc(m.Deleted, exact); i >= 0 {
			return m.Deleted[i], errDeletedNode
		}
		found = matching(func(n contexts.Node) bool {
			return abbreviates(text, n.Name) || strings.HasPrefix(n.ID, text) || strings.HasPrefix(n.ID, idPrefix+text)
		})
	}
	switch len(found) {
	case 0:
		return contexts.Node{}, fmt.Errorf("%w; see `metroctl node list`", errUnknownNode)
	case 1:
		return found[0], nil
	}
	var candidates []string
	for _, n := range found[:min(len(found), 5)] {
		candidates = append(candidates, fmt.Sprintf("%s (%s)", n.Name, n.ID))
	}
	return contexts.Node{}, fmt.Errorf("it matches %d nodes, such as %s; give a whole name or ID", len(found), strings.Join(candidates, ", "))
}

// abbreviates never splits a number: node-1 is not short for node-12.
func abbreviates(prefix, name string) bool {
	rest, ok := strings.CutPrefix(name, prefix)
	isDigit := func(b byte) bool { return '0' <= b && b <= '9' }
	return ok && (rest == "" || !isDigit(prefix[len(prefix)-1]) || !isDigit(rest[0]))
}

func nodeByID(nodes []*pb.Node, id string) *pb.Node {
	if i := slices.IndexFunc(nodes, func(n *pb.Node) bool { return n.GetId() == id }); i >= 0 {
		return nodes[i]
	}
	return nil
}

func selector(node *pb.Node) *pb.NodeSelector {
	return &pb.NodeSelector{By: &pb.NodeSelector_Id{Id: node.GetId()}}
}

// outcome is how a command has fared on one of the nodes that it names.
type outcome struct {
	name string
	node *pb.Node
	err  error
}

type outcomes []*outcome

// selectNodes looks up each name. One that is unknown fails alone, and a repeat is dropped.
func (s *session) selectNodes(ctx context.Context, names []string) (outcomes, error) {
	nodes, err := s.nodes(ctx)
	if err != nil {
		return nil, err
	}
	known := contexts.Memory{Nodes: summarize(nodes), Deleted: s.remembered().Deleted}
	var selected outcomes
	for _, name := range names {
		found, err := lookup(known, name)
		if err != nil {
			selected = append(selected, &outcome{name: name, node: &pb.Node{Id: found.ID, Name: found.Name}, err: err})
		} else if !slices.ContainsFunc(selected, func(o *outcome) bool { return o.node.GetId() == found.ID }) {
			selected = append(selected, &outcome{name: found.Name, node: nodeByID(nodes, found.ID)})
		}
	}
	return selected, nil
}

// pending yields those that have not failed.
func (all outcomes) pending() iter.Seq[*outcome] {
	return func(yield func(*outcome) bool) {
		for _, o := range all {
			if o.err == nil && !yield(o) {
				return
			}
		}
	}
}

func (all outcomes) nodes() []*pb.Node {
	var nodes []*pb.Node
	for o := range all.pending() {
		nodes = append(nodes, o.node)
	}
	return nodes
}

func (all outcomes) failures() []error {
	var errs []error
	for _, o := range all {
		if o.err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", o.name, o.err))
		}
	}
	return errs
}

func (all outcomes) err() error {
	failures := all.failures()
	if len(all) > 1 && len(failures) > 0 {
		return fmt.Errorf("%d of %d nodes failed:\n%w", len(failures), len(all), errors.Join(failures...))
	}
	return errors.Join(failures...)
}

// report prints "NAME result" for each node that succeeded, and returns the others' errors.
func (e *environment) report(all outcomes, result string) error {
	var rows [][]string
	for o := range all.pending() {
		rows = append(rows, []string{o.name + " " + result})
	}
	return errors.Join(e.show(messages(all.nodes()), rows), all.err())
}

// awaitNode waits until check accepts a node's record. It returns that record, and all the others.
func (s *session) awaitNode(ctx context.Context, what string, node *pb.Node, check func(*pb.Node) error) (*pb.Node, []*pb.Node, error) {
	var nodes []*pb.Node
	err := s.await(ctx, what, func(ctx context.Context) (err error) {
		if nodes, err = s.refresh(ctx); err != nil {
			return err
		}
		latest := nodeByID(nodes, node.GetId())
		if latest == nil {
			return errDeletedNode
		}
		node = latest
		return check(node)
	})
	return node, nodes, err
}
