// Package client talks to a Metropolis cluster as one of its users.
//
// A Client reaches the cluster's API through whichever curator is live, and a Node reaches one
// machine directly, which needs no quorum. Both verify their peer against the cluster's CA, and
// neither uses a proxy named in the environment.
package client

import (
	"context"
	"errors"
	"io"

	pb "metropolis.local/proto/metropolis/v1"
)

// Client is the Management API of a cluster. It is safe for concurrent use.
//
// Each call goes to a curator that has just said it is in touch with a quorum, so endpoints that
// are dead, frozen or cut off cost next to nothing. If there is no such curator, the call fails
// with codes.Unavailable and says what is wrong with each endpoint. No call is repeated.
type Client struct {
	pb.ManagementClient
	curators *curators
}

// New returns a client of the curators at endpoints, each a host with an optional port.
// It connects when it is first used.
func New(creds Credentials, endpoints ...string) (*Client, error) {
	config, err := creds.tlsConfig(curatorName)
	if err != nil {
		return nil, err
	}
	curators := &curators{tls: config}
	if err := curators.set(endpoints); err != nil {
		return nil, errors.Join(err, curators.close())
	}
	return &Client{ManagementClient: pb.NewManagementClient(curators), curators: curators}, nil
}

// SetEndpoints replaces the endpoints that later calls choose from.
func (c *Client) SetEndpoints(endpoints ...string) error {
	return c.curators.set(endpoints)
}

// Epoch returns the cluster's latest epoch that the client has met or been told, or zero. An epoch
// begins when the cluster is restored or recovered. No call goes to a curator of an earlier one.
func (c *Client) Epoch() uint64 {
	return c.curators.raiseEpoch(0)
}

// RequireEpoch tells the client what an earlier one's Epoch returned.
func (c *Client) RequireEpoch(epoch uint64) {
	c.curators.raiseEpoch(epoch)
}

// Close ends all calls and connections.
func (c *Client) Close() error {
	return c.curators.close()
}

// Nodes returns the nodes for which a CEL expression over `node` is true, sorted by name.
// An empty filter matches all.
func (c *Client) Nodes(ctx context.Context, filter string) ([]*pb.Node, error) {
	stream, err := c.GetNodes(ctx, &pb.GetNodesRequest{Filter: filter})
	if err != nil {
		return nil, err
	}
	var nodes []*pb.Node
	for {
		reply, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nodes, nil
		}
		if err != nil {
			return nil, err
		}
		nodes = append(nodes, reply.GetNode())
	}
}
