// Package podnet joins a node to the pod network: a WireGuard mesh in which
// each node owns one range of the cluster's.
//
//	pod ── veth ── node ── podnet ══ UDP ══ podnet ── node ── veth ── pod
//	                 └── masquerade ── everything else
//
// It owns the podnet link, the routes to the cluster's range and one nftables
// table. Only addresses from the nodes' ranges cross the mesh, and they appear
// nowhere else: every other packet is translated as it enters or leaves. Paths
// are therefore symmetric, and pass both WireGuard's check of source addresses
// and a strict reverse-path filter.
//
// Traffic does not depend on the curator, which is needed only to learn of
// changes. A change to one peer does not disturb another.
package podnet

import (
	"context"
	"crypto/ecdsa"
	"errors"
	"fmt"
	"net/netip"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// Mesh is one node's end of the pod network, which is IPv4.
type Mesh struct {
	NodeID  string
	NodeKey *ecdsa.PrivateKey
	// Address is the node's own, and must be on one of its links.
	Address netip.Addr
	// PodCIDR is the node's part of ClusterCIDR.
	PodCIDR, ClusterCIDR netip.Prefix
	Curator              pb.CuratorClient
}

// Gateway returns the first address of a node's range. It is the pods' router,
// the address at which they reach services on their own node, and the source
// of what the node sends to pods.
func Gateway(podCIDR netip.Prefix) netip.Addr {
	return podCIDR.Masked().Addr().Next()
}

// Run keeps the node in the mesh until ctx ends. It is healthy once the node
// holds its Gateway address, whether or not a curator answers.
//
// The link goes when Run returns. The nftables table and a route that refuses
// the cluster's range stay, so that nothing leaks before the next Run.
func (m *Mesh) Run(ctx context.Context) (err error) {
	if err := m.validate(); err != nil {
		return err
	}
	key, err := privateKey(m.NodeKey)
	if err != nil {
		return err
	}
	mtu, err := MTU(m.Address)
	if err != nil {
		return err
	}
	if err := m.forward(); err != nil {
		return err
	}
	dev, err := openDevice(supervisor.Log(ctx), key, mtu)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.close()) }()
	if err := m.routeToLink(); err != nil {
		return err
	}

	w := &watcher{mesh: m, ownKey: key.PublicKey()}
	supervisor.Start(ctx, "watch", w.run)
	supervisor.Healthy(ctx)
	return follow(ctx, dev, &w.peers)
}

func (m *Mesh) validate() error {
	switch {
	case !m.ClusterCIDR.Addr().Is4() || !within(m.PodCIDR, m.ClusterCIDR):
		return fmt.Errorf("the node's pod range %s is not an IPv4 range within the cluster's, %s", m.PodCIDR, m.ClusterCIDR)
	case m.ClusterCIDR.Contains(m.Address):
		return fmt.Errorf("the node's address %s is inside the cluster's pod range, %s", m.Address, m.ClusterCIDR)
	}
	return nil
}

func within(inner, outer netip.Prefix) bool {
	return inner.Bits() >= outer.Bits() && outer.Contains(inner.Addr())
}

// follow keeps dev's peers equal to wanted.
func follow(ctx context.Context, dev device, wanted *event.Value[map[wgtypes.Key]peer]) error {
	var applied map[wgtypes.Key]peer
	for {
		changed := wanted.Changed()
		peers := wanted.Get()
		if err := dev.configure(changes(applied, peers)); err != nil {
			return fmt.Errorf("configuring WireGuard's peers: %w", err)
		}
		applied = peers
		supervisor.Note(ctx, fmt.Sprintf("%s, peers: %d", dev, len(peers)))
		select {
		case <-changed:
		case <-dev.failed():
			return fmt.Errorf("%s has stopped", dev)
		case <-ctx.Done():
			return nil
		}
	}
}
