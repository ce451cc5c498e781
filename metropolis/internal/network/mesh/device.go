package mesh

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"metropolis.local/metropolis/internal/network/netdump"
	"metropolis.local/metropolis/internal/ports"
)

// device is the implementation of WireGuard behind the link.
type device interface {
	fmt.Stringer
	// peers returns those that it had when it was opened.
	peers() (map[wgtypes.Key]peer, error)
	// configure changes the given peers and leaves the rest alone.
	configure([]wgtypes.PeerConfig) error
	// failed is closed if the device stops by itself.
	failed() <-chan struct{}
	close() error
}

// openDevice takes over the kernel's link, with its peers and their sessions. If there is none that has
// this gateway, it creates the link, in the kernel if that can be done.
func openDevice(log *zap.Logger, key wgtypes.Key, mtu int, gateway netip.Addr) (device, error) {
	link, err := netdump.LinkWith(gateway)
	if err == nil && link.Attrs().Name == linkName && link.Type() == "wireguard" {
		err = netlink.LinkSetMTU(link, mtu)
	} else if err = Reset(); err == nil {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = linkName, mtu
		err = netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs})
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		log.Info("the kernel has no WireGuard; using wireguard-go")
		return openUserspace(log, key, mtu)
	}
	if err != nil {
		return nil, fmt.Errorf("creating the WireGuard link %s: %w", linkName, err)
	}

	client, err := wgctrl.New()
	if err != nil {
		return nil, fmt.Errorf("connecting to the kernel's WireGuard: %w", err)
	}
	dev := kernel{client}
	if err := client.ConfigureDevice(linkName, wgtypes.Config{PrivateKey: &key, ListenPort: new(int(ports.WireGuard))}); err != nil {
		return nil, errors.Join(fmt.Errorf("configuring %s: %w", linkName, err), dev.close())
	}
	return dev, nil
}

type kernel struct{ client *wgctrl.Client }

func (kernel) String() string { return "kernel WireGuard" }

func (k kernel) peers() (map[wgtypes.Key]peer, error) {
	device, err := k.client.Device(linkName)
	if err != nil {
		return nil, err
	}
	peers := map[wgtypes.Key]peer{}
	for _, found := range device.Peers {
		p := peer{key: found.PublicKey, address: found.Endpoint.AddrPort().Addr().Unmap()}
		if len(found.AllowedIPs) == 1 {
			p.podCIDR, _ = netip.ParsePrefix(found.AllowedIPs[0].String()) // What cannot be read is set again.
		}
		peers[p.key] = p
	}
	return peers, nil
}

func (k kernel) configure(peers []wgtypes.PeerConfig) error {
	return k.client.ConfigureDevice(linkName, wgtypes.Config{Peers: peers})
}

func (kernel) failed() <-chan struct{} { return nil }

func (k kernel) close() error { return k.client.Close() }
