package curator

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/common/ast"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	maxFilterBytes   = 4096
	maxFilterNesting = 32
	// maxFilterCost is for one node, in CEL's units. A comparison of two fields costs about 5.
	maxFilterCost = 20_000
	maxFilterTime = 5 * time.Second
)

var filterEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	return cel.NewEnv(
		cel.Types(&pb.Node{}),
		cel.Container("metropolis.v1"),
		cel.Variable("node", cel.ObjectType("metropolis.v1.Node")),
		cel.ParserRecursionLimit(maxFilterNesting),
	)
})

// filterNodes returns the nodes that a CEL expression is true of.
func filterNodes(ctx context.Context, filter string, nodes []*pb.Node) ([]*pb.Node, error) {
	if strings.TrimSpace(filter) == "" {
		return nodes, nil
	}
	program, err := compileFilter(filter)
	if err != nil {
		return nil, err
	}
	deadline := time.Now().Add(maxFilterTime)
	var matches []*pb.Node
	for _, node := range nodes {
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("the filter is too costly: it ran for %v", maxFilterTime)
		}
		result, _, err := program.ContextEval(ctx, map[string]any{"node": node})
		switch {
		case err == nil && result.Value() == true:
			matches = append(matches, node)
		case err == nil, strings.HasPrefix(err.Error(), "no such key"):
			// A filter on a label is meant for the nodes that have it.
		case strings.Contains(err.Error(), "cost limit"):
			return nil, fmt.Errorf("the filter is too costly: it takes over %d steps for one node", maxFilterCost)
		default:
			return nil, fmt.Errorf("the filter fails on %s: %w", node.GetName(), err)
		}
	}
	return matches, nil
}

func compileFilter(filter string) (cel.Program, error) {
	if len(filter) > maxFilterBytes {
		return nil, fmt.Errorf("the filter has %d bytes, and the limit is %d", len(filter), maxFilterBytes)
	}
	env, err := filterEnvironment()
	if err != nil {
		return nil, err
	}
	checked, issues := env.Parse(filter)
	if issues.Err() == nil {
		if err := checkGrowth(checked); err != nil {
			return nil, err
		}
		checked, issues = env.Check(checked)
	}
	if issues.Err() != nil {
		first := issues.Errors()[0]
		return nil, fmt.Errorf("bad filter, at column %d: %s", max(first.Location.Column(), 0)+1, first.Message)
	}
	if checked.OutputType() != cel.BoolType {
		return nil, fmt.Errorf("bad filter: it must be true or false, but is of type %v", checked.OutputType())
	}
	return env.Program(checked, cel.CostLimit(maxFilterCost), cel.InterruptCheckFrequency(100))
}

// checkGrowth refuses the one way to double a value at each step. CEL counts neither checking the
// type of such a value nor comparing it, and cannot interrupt either.
func checkGrowth(parsed *cel.Ast) error {
	root := ast.NavigateAST(parsed.NativeRep())
	variables := map[string]bool{}
	for _, loop := range ast.MatchDescendants(root, ast.KindMatcher(ast.ComprehensionKind)) {
		variables[loop.AsComprehension().IterVar()] = true
	}
	isLiteral := func(e ast.NavigableExpr) bool { return e.Kind() == ast.ListKind || e.Kind() == ast.MapKind }
	for _, literal := range ast.MatchDescendants(root, isLiteral) {
		for _, name := range ast.MatchDescendants(literal, ast.KindMatcher(ast.IdentKind)) {
			if variables[name.AsIdent()] {
				return fmt.Errorf("the filter is too costly: it builds a list or map from the loop variable %s; use all or exists", name.AsIdent())
			}
		}
	}
	return nil
}
