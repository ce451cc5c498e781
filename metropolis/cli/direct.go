package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"metropolis.local/metropolis/cli/internal/contexts"
	"metropolis.local/metropolis/client"
	pb "metropolis.local/proto/metropolis/v1"
)

// withNode makes a command's body of a function that talks to the node in the first argument,
// and gets the remaining ones. It needs no quorum, and is bounded only if --timeout is given.
func (e *environment) withNode(body func(context.Context, *client.Node, []string) error) func(*cobra.Command, []string) error {
	return e.withSession(0, func(ctx context.Context, s *session, args []string) error {
		if !isAddress(args[0]) {
			s.glance(ctx)
		}
		target, err := s.locate(args[0])
		if err != nil {
			return fmt.Errorf("%s: %w", args[0], err)
		}
		node, err := client.DialNode(s.creds, target.Address, target.ID)
		if err != nil {
			return err
		}
		defer func() { _ = node.Close() }()

		// A stream may be silent for long, so only this call can tell a frozen node from a calm one.
		probe, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		if _, err := node.GetStatus(probe, &pb.GetStatusRequest{}); status.Code(err) == codes.Unavailable || status.Code(err) == codes.DeadlineExceeded {
			return fmt.Errorf("%s does not answer at %s: %w; if it has moved, give its address instead", args[0], target.Address, err)
		}
		if err := body(ctx, node, args[1:]); err != nil {
			return fmt.Errorf("%s: %w", args[0], err)
		}
		return nil
	})
}

// locate finds a node by what is remembered. An address stands for whichever node is there.
func (s *session) locate(text string) (contexts.Node, error) {
	if isAddress(text) {
		return contexts.Node{Address: text}, nil
	}
	node, err := lookup(s.remembered(), text)
	if errors.Is(err, errDeletedNode) {
		err = nil // It may still run, and its logs say what it makes of that.
	}
	if err == nil && node.Address == "" {
		err = errors.New("it has not reported an address; give the address instead")
	}
	return node, err
}

func isAddress(text string) bool {
	_, err := netip.ParseAddrPort(text)
	return err == nil || isIP(text)
}

// nodeStatus asks a node about itself.
func (s *session) nodeStatus(ctx context.Context, target contexts.Node) (*pb.GetStatusResponse, error) {
	node, err := client.DialNode(s.creds, target.Address, target.ID)
	if err != nil {
		return nil, err
	}
	defer func() { _ = node.Close() }()
	return node.GetStatus(ctx, &pb.GetStatusRequest{})
}

// receive hands each message of a stream to use. An endless stream is expected to be cut short,
// so for it, the end of ctx is no error.
func receive[Reply any](ctx context.Context, stream grpc.ServerStreamingClient[Reply], endless bool, use func(*Reply) error) error {
	for {
		reply, err := stream.Recv()
		if errors.Is(err, io.EOF) || (err != nil && endless && expired(ctx)) {
			return nil
		}
		if err == nil {
			err = use(reply)
		}
		if err != nil {
			return err
		}
	}
}
