package podnet

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"metropolis.local/metropolis/internal/ports"
)

// device is the implementation of WireGuard behind the link.
type device interface {
	fmt.Stringer
	// configure changes the given peers and leaves the rest alone.
	configure([]wgtypes.PeerConfig) error
	// failed is closed if the device stops by itself.
	failed() <-chan struct{}
	// close removes the link.
	close() error
}

// openDevice creates the link, with no peers, in the kernel if that can be done.
func openDevice(log *zap.Logger, key wgtypes.Key, mtu int) (device, error) {
	// A process that was killed leaves its kernel link behind.
	if err := removeLink(); err != nil {
		return nil, err
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = linkName, mtu
	err := netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs})
	if errors.Is(err, unix.EOPNOTSUPP) {
		log.Info("the kernel has no WireGuard; using wireguard-go")
		return openUserspace(log, key, mtu)
	}
	if err != nil {
		return nil, fmt.Errorf("creating the WireGuard link %s: %w", linkName, err)
	}

	client, err := wgctrl.New()
	if err != nil {
		return nil, errors.Join(fmt.Errorf("connecting to the kernel's WireGuard: %w", err), removeLink())
	}
	dev := kernel{client}
	if err := client.ConfigureDevice(linkName, wgtypes.Config{PrivateKey: &key, ListenPort: new(int(ports.WireGuard))}); err != nil {
		return nil, errors.Join(fmt.Errorf("configuring %s: %w", linkName, err), dev.close())
	}
	return dev, nil
}

type kernel struct{ client *wgctrl.Client }

func (kernel) String() string { return "kernel WireGuard" }

func (k kernel) configure(peers []wgtypes.PeerConfig) error {
	return k.client.ConfigureDevice(linkName, wgtypes.Config{Peers: peers})
}

func (kernel) failed() <-chan struct{} { return nil }

func (k kernel) close() error { return errors.Join(k.client.Close(), removeLink()) }
