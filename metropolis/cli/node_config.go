package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"metropolis.local/metropolis/client"
	"metropolis.local/metropolis/internal/config"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
	pb "metropolis.local/proto/metropolis/v1"
)

var errNotOnTrial = errors.New("it has dropped the new network, after a restart or for another change")

func newNodeConfigCommand(env *environment) *cobra.Command {
	get := &cobra.Command{
		Use:               "get NODE",
		Short:             "Print a node's parameters",
		Args:              arguments(1, 1),
		ValidArgsFunction: byPosition(env.completeNodes, nil),
		RunE: env.withNode(func(ctx context.Context, node *client.Node, _ []string) error {
			ctx, cancel := env.limit(ctx, queryTimeout)
			defer cancel()
			reply, err := node.GetConfig(ctx, &pb.GetConfigRequest{})
			if err != nil {
				return err
			}
			if env.output != formatJSON {
				return env.write([]byte(printableLines(reply.GetConfig())))
			}
			parameters, err := config.ParseParameters("its parameters", []byte(reply.GetConfig()))
			if err != nil {
				return err
			}
			return env.show(message{parameters}, nil)
		}),
	}
	var revertAfter time.Duration
	set := &cobra.Command{
		Use:               "set NODE FILE",
		Short:             "Change a node's network or kernel arguments, which revert unless the node can be reached again",
		Args:              arguments(2, 2),
		ValidArgsFunction: byPosition(env.completeNodes, completeFiles),
		RunE: env.withSession(0, func(ctx context.Context, s *session, args []string) error {
			parameters, err := config.LoadParameters(args[1])
			if err != nil {
				return err
			}
			if parameters.GetEnrolment() != nil {
				return fmt.Errorf("%s holds a ticket, which is only for `metroctl install`; remove that key", args[1])
			}
			if err := s.setConfig(ctx, args[0], parameters, revertAfter); err != nil {
				return fmt.Errorf("%s: %w", args[0], err)
			}
			return nil
		}),
	}
	set.Flags().DurationVar(&revertAfter, "revert-after", time.Minute, "how long the node waits to be reached on its new network")
	return group("config", "Read and change a node's parameters", get, set)
}

func (s *session) setConfig(ctx context.Context, name string, parameters *storedv1.Parameters, revertAfter time.Duration) error {
	text, err := config.RenderParameters(parameters)
	if err != nil {
		return err
	}
	target, _, err := s.reach(ctx, name)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, max(revertAfter, glanceTimeout))
	defer cancel()
	err = tryAndKeep(ctx, func(ctx context.Context) error {
		return s.api.Ask(ctx, target, glanceTimeout, func(ctx context.Context, node *client.Node) error {
			_, err := node.TryConfig(ctx, &pb.TryConfigRequest{Config: string(text), RevertAfter: durationpb.New(revertAfter)})
			return err
		})
	}, func(ctx context.Context) (err error) {
		target.Address, err = s.keepConfig(ctx, target, parameters, string(text))
		return err
	})
	if err != nil && client.Expired(ctx) {
		return fmt.Errorf("%w; it returns to its old network by itself", err)
	} else if err != nil {
		return err
	}
	s.moved(target)
	if len(parameters.GetKernelArgs()) > 0 {
		s.env.notef("New kernelArgs take effect at `metroctl node reboot %s`.", target.Name)
	}
	return s.env.done("%s has its new network, and answers at %s", target.Name, target.Address)
}

// tryAndKeep begins a trial, and confirms it. If try gets no answer, that may have gone with the old
// address, or the request may never have arrived. Only keep can tell which.
func tryAndKeep(ctx context.Context, try, keep func(context.Context) error) error {
	tried := try(ctx)
	if tried != nil && !client.Transient(tried) {
		return tried
	}
	return client.Await(ctx, "it to answer on its new network", func(ctx context.Context) error {
		if err := keep(ctx); tried == nil || !errors.Is(err, errNotOnTrial) {
			return err
		}
		tried = try(ctx)
		return cmp.Or(tried, notYetf("it has only just begun to change"))
	})
}

// keepConfig confirms a trial over a new connection, wherever the node may be now, and returns that address.
func (s *session) keepConfig(ctx context.Context, target client.Location, parameters *storedv1.Parameters, text string) (string, error) {
	addresses := append([]string{target.Address}, s.env.endpoints...)
	for _, link := range parameters.GetNetwork().GetLinks() {
		for _, address := range link.GetAddresses() {
			addresses = append(addresses, netip.MustParsePrefix(address).Addr().String())
		}
	}
	// Only the cluster can know what DHCP has given it.
	if known, err := lookup(s.api.Directory(), target.ID); err == nil {
		addresses = append(addresses, known.Address)
	}
	addresses = slices.Compact(slices.Sorted(slices.Values(addresses)))

	type answer struct {
		address string
		err     error
	}
	answers := make(chan answer, len(addresses))
	for _, address := range addresses {
		go func() {
			answers <- answer{address, s.api.Ask(ctx, client.Location{ID: target.ID, Address: address}, glanceTimeout, func(ctx context.Context, node *client.Node) error {
				_, err := node.KeepConfig(ctx, &pb.KeepConfigRequest{Config: text})
				return err
			})}
		}()
	}
	best := answer{target.Address, notYetf("it does not answer at %v", addresses)}
	for range addresses {
		switch a := <-answers; {
		case best.err == nil:
		case status.Code(a.err) == codes.Aborted && client.Transient(best.err):
			best.err = errNotOnTrial
		case a.err == nil || !client.Transient(a.err):
			best = a
		}
	}
	if client.Transient(best.err) {
		s.glance(ctx)
	}
	return best.address, best.err
}

// moved remembers where a node answers, which for a lone member no curator could tell.
func (s *session) moved(target client.Location) {
	s.api.EditDirectory(func(m *client.Directory) {
		m.Nodes = slices.Clone(m.Nodes)
		for i, node := range m.Nodes {
			if node.ID == target.ID && isIP(target.Address) {
				if slices.Contains(m.Endpoints, node.Address) {
					m.Endpoints = append(slices.Clip(m.Endpoints), target.Address)
				}
				m.Nodes[i].Address = target.Address
			}
		}
	})
}
