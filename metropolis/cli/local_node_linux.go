package cli

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/system/local"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

// localAction does something to one node of a local cluster.
type localAction func(ctx context.Context, c *local.Cluster, node string) error

func (l *localCLI) newNodeCommands() []*cobra.Command {
	at := func(f func(*local.Cluster, string) error) localAction {
		return func(_ context.Context, c *local.Cluster, node string) error { return f(c, node) }
	}
	stop := func(ctx context.Context, c *local.Cluster, node string) error {
		l.progressf("Waiting for %s to stop", node)
		return c.Stop(ctx, node)
	}
	return []*cobra.Command{
		{
			Use: "add-node", Short: "Start one more node, which waits for approval", Args: arguments(0, 0),
			RunE: l.asRoot(func(ctx context.Context, _ []string) error { return l.addNode(ctx) }),
		},
		l.newStartCommand(),
		l.newAction("stop", "Shut nodes down in order", "is stopped", stop),
		l.newAction("kill", "Kill the processes of nodes at once; under qemu, cut their power", "is stopped", at((*local.Cluster).Kill)),
		l.newAction("freeze", "Suspend the processes of nodes; their kernel still answers", "is frozen", at((*local.Cluster).Freeze)),
		l.newAction("thaw", "Resume frozen nodes", "is running", at((*local.Cluster).Thaw)),
		l.newAction("isolate", "Drop all traffic to and from nodes", "is isolated", at((*local.Cluster).Isolate)),
		l.newAction("heal", "Reconnect isolated nodes", "is connected", at((*local.Cluster).Heal)),
		l.newAction("wipe", "Erase nodes, which then enrol as new ones", "is blank, and enrols again", l.wipe),
	}
}

// newAction returns a command that acts on each node named, and fails if any failed.
func (l *localCLI) newAction(verb, short, result string, act localAction) *cobra.Command {
	return &cobra.Command{
		Use: verb + " NODE...", Short: short, Args: arguments(1, unlimited), ValidArgsFunction: l.completeNodes,
		RunE: l.asRoot(func(ctx context.Context, args []string) error {
			c, _, err := l.cluster()
			if err != nil {
				return err
			}
			names := make([]string, len(args))
			for i, arg := range args {
				if names[i], err = l.resolve(c, arg); err != nil {
					return err
				}
			}
			ctx, cancel := l.limit(ctx, patience(c))
			defer cancel()
			var errs []error
			for _, name := range names {
				err := act(ctx, c, name)
				if err == nil {
					err = l.done("%s %s", name, result)
				}
				errs = append(errs, err)
			}
			return errors.Join(errs...)
		}),
	}
}

// resolve returns the name of the node with a name, an address, or an ID that begins with text.
func (l *localCLI) resolve(c *local.Cluster, text string) (string, error) {
	for _, n := range c.Nodes {
		if text == n.Name() || text == n.Address.String() {
			return n.Name(), nil
		}
	}
	if saved, err := l.store.Load(c.Name); err == nil && text != "" {
		matches := slices.DeleteFunc(saved.Nodes, func(n client.Location) bool { return !strings.HasPrefix(n.ID, text) })
		if len(matches) == 1 {
			text = matches[0].Name
		}
	}
	_, err := c.Node(text)
	return text, err
}

func (l *localCLI) newStartCommand() *cobra.Command {
	var text string
	var address netip.Addr
	var noWait bool
	booted := map[string]time.Time{}
	cmd := l.newAction("start", "Boot stopped nodes", "is running", func(ctx context.Context, c *local.Cluster, node string) error {
		if address.IsValid() {
			// Members that have all moved cannot take up their roles until they are told.
			noWait = true
			if err := l.move(c, node, address); err != nil {
				return err
			}
		}
		if n, err := c.Node(node); err == nil {
			if status, err := c.Status(*n); err == nil && status.State == local.Stopped {
				booted[node] = time.Now()
			}
		}
		return l.boot(ctx, c, node)
	})
	cmd.Flags().BoolVar(&noWait, "no-wait", false, "return once the nodes can be managed")
	cmd.Flags().StringVar(&text, "address", "", "come back at another address of the cluster's subnet")
	cmd.PreRunE = func(cmd *cobra.Command, args []string) (err error) {
		if !cmd.Flags().Changed("address") {
			return nil
		}
		if address, err = netip.ParseAddr(text); err != nil {
			return fmt.Errorf("--address %q is not an IP address", text)
		}
		return arguments(1, 1)(cmd, args)
	}
	cmd.PostRunE = l.asRoot(func(ctx context.Context, _ []string) error {
		c, _, err := l.cluster()
		if err != nil || noWait {
			return err
		}
		return l.awaitCluster(ctx, c, booted)
	})
	return cmd
}

// move changes a stopped node's address, in the context too: the cluster may be unable to say.
func (l *localCLI) move(c *local.Cluster, name string, address netip.Addr) error {
	n, err := c.Node(name)
	if err != nil {
		return err
	}
	from := n.Address.String()
	if err := c.Move(name, address); err != nil || !l.hasContext(c) {
		return err
	}
	saved, err := l.store.Load(c.Name)
	if err != nil {
		return err
	}
	if i := slices.Index(saved.Endpoints, from); i >= 0 {
		saved.Endpoints[i] = address.String()
	}
	for i := range saved.Nodes {
		if saved.Nodes[i].Name == name {
			saved.Nodes[i].Address = address.String()
		}
	}
	return l.store.Remember(c.Name, saved.Memory)
}

// boot starts a node and waits until it can be managed, or if it has yet to enrol, until it is on
// the network. It waits for nothing that needs a quorum, so nodes can be started in any order.
func (l *localCLI) boot(ctx context.Context, c *local.Cluster, name string) error {
	if err := c.Start(name); err != nil {
		return err
	}
	n, err := c.Node(name)
	if err != nil {
		return err
	}
	switch status, err := c.Status(*n); {
	case err != nil:
		return err
	case status.State == local.Frozen:
		return fmt.Errorf("%s is frozen; resume it with `metroctl local thaw %[1]s`", name)
	case status.Isolated:
		return fmt.Errorf("%s is isolated; reconnect it with `metroctl local heal %[1]s`", name)
	}
	return watching(ctx, c, []local.Node{*n}, func(ctx context.Context) error {
		return client.Await(ctx, name+" to boot", func(ctx context.Context) error {
			conn, err := (&net.Dialer{}).DialContext(ctx, "tcp", netip.AddrPortFrom(n.Address, ports.Management).String())
			switch {
			case err == nil:
				return conn.Close()
			case errors.Is(err, syscall.ECONNREFUSED) && c.Joining(*n):
				return nil
			}
			return client.NotYet(err.Error())
		})
	})
}

func (l *localCLI) addNode(ctx context.Context) error {
	c, _, err := l.cluster()
	if err != nil {
		return err
	}
	ctx, cancel := l.limit(ctx, patience(c))
	defer cancel()
	s, err := l.connectLocal(c)
	if err != nil {
		return err
	}
	defer s.close()
	ticket, err := s.localTicket(ctx, nil)
	if err != nil {
		return err
	}
	n, err := c.AddNode()
	if err != nil {
		return err
	}
	if err := c.Provision(n.Name(), ticket); err != nil {
		return err
	}
	if err := c.Start(n.Name()); err != nil {
		return err
	}
	err = watching(ctx, c, c.Nodes[n.Number-1:n.Number], func(ctx context.Context) error {
		_, err := s.awaitRegistered(ctx, n.Name())
		return err
	})
	if err != nil {
		return err
	}
	return l.done("%s is at %s, and waits for `metroctl node approve %[1]s`", n.Name(), n.Address)
}

func (l *localCLI) wipe(ctx context.Context, c *local.Cluster, name string) error {
	s, err := l.connectLocal(c)
	if err != nil {
		return err
	}
	defer s.close()
	nodes, err := s.api.AllNodes(ctx)
	if err != nil {
		return err
	}
	if members := holders(nodes, consensusMember); len(members) == 1 && members[0].GetName() == name {
		return fmt.Errorf("%s is the only %s, so it would have no cluster to join; use `metroctl local down`", name, consensusMember)
	}
	recorded := slices.DeleteFunc(nodes, func(n *pb.Node) bool { return n.GetName() != name })
	if err := l.confirm(ctx, fmt.Sprintf("This erases the key of %s and all its data, volumes included.", name)+s.volumesAtStake(ctx, recorded...)); err != nil {
		return err
	}
	// The ticket comes first, since the cluster may lose its quorum with the node.
	ticket, err := s.localTicket(ctx, nil)
	if err != nil {
		return err
	}
	if err := c.Erase(name); err != nil {
		return err
	}
	if err := c.Provision(name, ticket); err != nil {
		return err
	}
	if len(recorded) > 0 {
		l.notef("The cluster still lists the old %s. Delete that one, then approve the new one.", name)
	}
	return l.boot(ctx, c, name)
}

// localTicket returns parameters that enrol one node: at once with roles, or if there are none,
// when it is approved.
func (s *session) localTicket(ctx context.Context, roles roleSet) (*storedv1.Parameters, error) {
	reply, err := client.Call(ctx, s.api, s.api.CreateTicket, &pb.CreateTicketRequest{MaxUses: 1, Roles: roles.proto(), AutoApprove: len(roles) > 0})
	if err != nil {
		return nil, err
	}
	return &storedv1.Parameters{Enrolment: &storedv1.Parameters_Ticket{Ticket: reply.GetText()}}, nil
}

func (s *session) awaitRegistered(ctx context.Context, name string) (node *pb.Node, err error) {
	err = s.api.Await(ctx, name+" to register", func(ctx context.Context) error {
		nodes, err := s.api.Nodes(ctx, "")
		if err != nil {
			return err
		}
		i := slices.IndexFunc(nodes, func(n *pb.Node) bool { return n.GetName() == name })
		if i < 0 {
			return client.NotYet("the cluster does not list it")
		}
		node = nodes[i]
		return nil
	})
	return node, err
}
