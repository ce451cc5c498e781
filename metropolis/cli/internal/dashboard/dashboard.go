// Package dashboard is a live view of a cluster in a terminal.
//
//	curators ── Survey ──► the list of nodes
//	each node on screen ─► its usage and its supervisor tree
//	the selected node ───► the logs of the selected service
//
// Each of these is asked on its own and with a deadline, so a lost quorum or a frozen node holds up
// no other, and what was last heard stays on screen, marked as old. Nodes that are scrolled out of
// sight are not asked. All text reaches the terminal as cells, which hold no control of a node's.
package dashboard

import (
	"context"
	"io"

	tea "charm.land/bubbletea/v2"

	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// Config says how to reach a cluster. Its functions are called concurrently.
type Config struct {
	// Name and Nodes stand for the cluster until a curator answers.
	Name  string
	Nodes []*pb.Node
	// Survey asks a curator, once.
	Survey func(context.Context) (*pb.GetClusterResponse, []*pb.Node, error)
	Dial   func(*pb.Node) (*client.Node, error)
	// Explain words an error for the user.
	Explain func(error) string
}

// Run shows the dashboard until the user quits or ctx ends, and leaves the terminal as it was.
func Run(ctx context.Context, config Config, in io.Reader, out io.Writer) error {
	calls, cancel := context.WithCancel(ctx)
	defer cancel()
	program := tea.NewProgram(newModel(calls, config), tea.WithInput(in), tea.WithOutput(out), tea.WithoutSignalHandler())
	defer context.AfterFunc(ctx, program.Quit)()
	_, err := program.Run()
	return err
}
