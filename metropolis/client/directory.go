package client

import (
	"cmp"
	"context"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "metropolis.local/proto/metropolis/v1"
)

const (
	// maxDeleted bounds how many deleted nodes a Directory holds.
	maxDeleted = 64
	// maxAsked bounds how many nodes are asked where the curators are, and discoveryTimeout for how long.
	maxAsked         = 16
	discoveryTimeout = time.Second
)

// A Directory is what a client has learned of where a cluster is. A program that saves it can reach
// the nodes with no quorum, and finds a control plane that moved while the program was not running.
type Directory struct {
	// Endpoints are the curators, each a host with an optional port.
	Endpoints []string   `json:"endpoints"`
	Nodes     []Location `json:"nodes,omitempty"`
	// Deleted holds the nodes that most recently left Nodes.
	Deleted []Location `json:"deleted,omitempty"`
	// Epoch is the latest that was seen. Curators of an earlier one are refused.
	Epoch uint64 `json:"epoch,omitempty"`
}

// A Location is enough to find a node and to verify it.
type Location struct {
	ID         string `json:"id"`
	Name       string `json:"name"`
	Address    string `json:"address,omitempty"`
	Controller bool   `json:"controller,omitempty"`
}

// Locate returns where the records say that the nodes are.
func Locate(nodes ...*pb.Node) (locations []Location) {
	for _, node := range nodes {
		locations = append(locations, Location{
			ID:         node.GetId(),
			Name:       node.GetName(),
			Address:    node.GetStatus().GetExternalAddress(),
			Controller: node.GetRoles().GetKubernetesController() != nil,
		})
	}
	return locations
}

// Directory returns what the client knows now. The caller must not write to its slices.
func (c *Client) Directory() Directory {
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.options, &Options{}).Directory
}

// EditDirectory tells the client what the caller has learned elsewhere. edit must not write to the
// slices that it is given. The epoch never falls.
func (c *Client) EditDirectory(edit func(*Directory)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.options == nil {
		return
	}
	d := c.options.Directory
	edit(&d)
	d.Epoch = c.curators.raiseEpoch(d.Epoch)
	d.Endpoints = slices.Compact(slices.Sorted(slices.Values(d.Endpoints)))
	if len(d.Deleted) == 0 {
		d.Deleted = nil
	}
	if reflect.DeepEqual(d, c.options.Directory) {
		return
	}
	c.options.Directory = d
	if len(c.options.Only) == 0 {
		_ = c.curators.set(d.Endpoints) // A list that is of no use leaves the last one in force.
	}
	if c.options.Save != nil {
		c.options.Save(d)
	}
}

// Refresh brings the Directory up to date. That of a developer, who may not list the nodes, has only the members.
func (c *Client) Refresh(ctx context.Context) error {
	_, refusal := c.Nodes(ctx, "")
	if status.Code(refusal) != codes.PermissionDenied {
		return refusal
	}
	plane, err := c.GetControlPlane(ctx, &pb.GetControlPlaneRequest{})
	if Transient(err) {
		return err
	} else if err != nil {
		return refusal
	}
	c.learn(plane.GetMembers())
	return nil
}

// learn takes in a list of all nodes.
func (c *Client) learn(nodes []*pb.Node) {
	if c.options == nil {
		return
	}
	var members []string
	listed := map[string]bool{}
	for _, node := range nodes {
		listed[node.GetId()] = true
		if address := node.GetStatus().GetExternalAddress(); address != "" && (node.GetSeat() != nil || node.GetRoles().GetConsensusMember() != nil) {
			members = append(members, address)
		}
	}
	// After the members have moved, the first list still has their old addresses, and not the one that sent it.
	if source := c.curators.lastHost(); len(members) > 0 && slices.Contains(c.Directory().Endpoints, source) {
		members = append(members, source)
	}
	c.EditDirectory(func(d *Directory) {
		d.Deleted = slices.DeleteFunc(slices.Concat(d.Nodes, d.Deleted), func(old Location) bool { return listed[old.ID] })
		d.Deleted = d.Deleted[:min(len(d.Deleted), maxDeleted)]
		d.Nodes = Locate(nodes...)
		// An endpoint that is more than an IP address came from the operator, and may be the only way in through a NAT.
		if len(members) > 0 {
			d.Endpoints = append(slices.DeleteFunc(slices.Clone(d.Endpoints), isIP), members...)
		}
	})
}

// Discover asks some of the Directory's nodes where the curators are, and adds those to its endpoints.
// The client's waits and watches do so by themselves whenever no curator is available.
func (c *Client) Discover(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, discoveryTimeout)
	defer cancel()
	known := c.Directory().Nodes
	var asking sync.WaitGroup
	for _, location := range known[:min(len(known), maxAsked)] {
		asking.Go(func() {
			reply, _ := c.NodeStatus(ctx, location) // One that is silent names no member.
			c.EditDirectory(func(d *Directory) {
				for _, member := range reply.GetBackends().GetMembers() {
					if isIP(member.GetAddress()) {
						d.Endpoints = append(slices.Clip(d.Endpoints), member.GetAddress())
					}
				}
			})
		})
	}
	asking.Wait()
}

// afterCall looks for the curators elsewhere if a call found none, and saves any epoch that it met.
func (c *Client) afterCall(ctx context.Context, err error) {
	if c.options != nil && len(c.options.Only) == 0 && status.Code(err) == codes.Unavailable {
		c.Discover(ctx)
	}
	if c.Epoch() > c.Directory().Epoch {
		c.EditDirectory(func(*Directory) {})
	}
}

func isIP(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil
}
