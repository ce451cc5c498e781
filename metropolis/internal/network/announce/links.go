package announce

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mdlayher/arp"
	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/network/netdump"
	"metropolis.local/pkg/event"
)

// linksInterval is how often the links are looked at again. Their events would come with every pod.
const linksInterval = 2 * time.Second

const (
	// A worker that was cut off and then gets ARP, after none for quietLink, has probably been reconnected and
	// replaced. It holds its replies back for hesitation, in which it hears the other workers if it can.
	quietLink  = 3 * time.Second
	hesitation = 4 * tick
)

// links answers ARP on each of the node's Ethernet links that has a network.
type links struct {
	// fallback is an address of the link that serves whatever is in none of the networks.
	fallback netip.Addr
	holds    func(netip.Addr) bool
	log      *zap.Logger
	// cutOff is set while the worker hears nobody at all.
	cutOff atomic.Bool

	refreshed time.Time
	networks  []netip.Prefix
	answering sync.WaitGroup
	open      event.Value[[]*link]
}

type link struct {
	index    int
	hardware string
	// addresses are the node's own, each with its network's length.
	addresses []netip.Prefix
	client    *arp.Client
	// broken is set once it can no longer be read.
	broken atomic.Bool
}

// refresh returns the networks of the links that are up.
func (l *links) refresh() ([]netip.Prefix, error) {
	if time.Since(l.refreshed) < linksInterval {
		return l.networks, nil
	}
	l.refreshed = time.Now()
	all, err := netdump.Addresses(nil)
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	byLink := map[int][]netip.Prefix{}
	for _, a := range all {
		// A single address is that of a pod's link, of the mesh, or one that floats.
		if prefix, err := netip.ParsePrefix(a.IPNet.String()); err == nil && a.Scope == unix.RT_SCOPE_UNIVERSE && (!prefix.IsSingleIP() || prefix.Addr() == l.fallback) {
			byLink[a.LinkIndex] = append(byLink[a.LinkIndex], prefix)
		}
	}
	var next []*link
	l.networks = nil
	for _, index := range slices.Sorted(maps.Keys(byLink)) {
		if k := l.reopen(index, byLink[index]); k != nil {
			next = append(next, k)
			for _, address := range k.addresses {
				l.networks = append(l.networks, address.Masked())
			}
		}
	}
	l.replace(next)
	return l.networks, nil
}

// reopen returns nil for a link on which nothing can be announced.
func (l *links) reopen(index int, addresses []netip.Prefix) *link {
	device, err := netlink.LinkByIndex(index)
	if err != nil || len(device.Attrs().HardwareAddr) != 6 || device.Attrs().RawFlags&unix.IFF_RUNNING == 0 {
		return nil
	}
	attrs := device.Attrs()
	for _, k := range l.open.Get() {
		if k.index == index && k.hardware == attrs.HardwareAddr.String() && slices.Equal(k.addresses, addresses) && !k.broken.Load() {
			return k
		}
	}
	k := &link{index: index, hardware: attrs.HardwareAddr.String(), addresses: addresses}
	if k.client, err = arp.Dial(&net.Interface{Index: index, Name: attrs.Name, HardwareAddr: attrs.HardwareAddr}); err != nil {
		l.log.Warn("no address can be announced on a link", zap.String("link", attrs.Name), zap.Error(err))
		return nil
	}
	l.answering.Go(func() { l.answer(k) })
	return k
}

func (l *links) replace(next []*link) {
	for _, k := range l.open.Get() {
		if !slices.Contains(next, k) {
			_ = k.client.Close()
		}
	}
	l.open.Set(next)
}

func (l *links) close() {
	l.replace(nil)
	l.answering.Wait()
}

// linkFor returns the link on which an address belongs, or nil.
func (l *links) linkFor(address netip.Addr) (found *link) {
	for _, k := range l.open.Get() {
		for _, own := range k.addresses {
			if own.Contains(address) {
				return k
			}
			if own.Addr() == l.fallback {
				found = k
			}
		}
	}
	return found
}

// A hesitancy decides how long the replies on one link wait.
type hesitancy struct{ lastFrame, until time.Time }

// delay takes in a frame's arrival.
func (h *hesitancy) delay(now time.Time, cutOff bool) time.Duration {
	if cutOff && now.Sub(h.lastFrame) >= quietLink {
		h.until = now.Add(hesitation)
	}
	h.lastFrame = now
	return max(0, h.until.Sub(now))
}

func (l *links) answer(k *link) {
	var h hesitancy
	for {
		request, frame, err := k.client.Read()
		if _, unreadable := errors.AsType[*net.OpError](err); unreadable {
			k.broken.Store(true)
			return
		}
		delay := h.delay(time.Now(), l.cutOff.Load())
		// A request about its own sender is an announcement. One that was sent to another machine may still be flooded here.
		if err != nil || request.Operation != arp.OperationRequest || request.SenderIP == request.TargetIP ||
			frame.Destination.String() != k.hardware && frame.Destination[0]&1 == 0 {
			continue
		}
		reply := func() {
			if l.holds(request.TargetIP) && l.linkFor(request.TargetIP) == k {
				_ = k.client.Reply(request, k.client.HardwareAddr(), request.TargetIP) // If it is lost, the neighbour asks again.
			}
		}
		if delay > 0 && l.holds(request.TargetIP) {
			time.AfterFunc(delay, reply)
		} else {
			reply()
		}
	}
}

// announce sends a gratuitous ARP, which turns neighbours from the last holder.
func (l *links) announce(address netip.Addr) {
	k := l.linkFor(address)
	if k == nil {
		return
	}
	broadcast := net.HardwareAddr{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
	packet, err := arp.NewPacket(arp.OperationRequest, k.client.HardwareAddr(), address, broadcast, address)
	if err == nil {
		err = k.client.WriteTo(packet, broadcast)
	}
	if err != nil {
		l.log.Warn("an announcement is lost", zap.Stringer("address", address), zap.Error(err))
	}
}
