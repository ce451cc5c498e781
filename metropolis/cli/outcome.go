package cli

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// outcome is how a command has fared on one of the nodes that it names.
type outcome struct {
	name string
	node *pb.Node
	err  error
}

type outcomes []*outcome

// selectNodes looks up each name. One that is unknown fails alone, and a repeat is dropped.
func (s *session) selectNodes(ctx context.Context, names []string) (outcomes, error) {
	nodes, err := s.api.AllNodes(ctx)
	if err != nil {
		return nil, err
	}
	known := client.Directory{Nodes: client.Locate(nodes...), Deleted: s.api.Directory().Deleted}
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

// record takes the results of a wait for nodes().
func (all outcomes) record(results []client.Awaited) {
	for i, o := range slices.Collect(all.pending()) {
		o.node, o.err = results[i].Node, results[i].Err
	}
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
