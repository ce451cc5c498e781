package machine

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	storedv1 "metropolis.local/proto/metropolis/stored/v1"
)

// The read-only root links to these from /etc.
const (
	hostsFile     = storage.RunDir + "/hosts"
	resolverFile  = storage.RunDir + "/resolv.conf"
	machineIDFile = storage.RunDir + "/machine-id"
)

// Machine is the service that sets up a node's network and watches its address.
type Machine struct {
	Parameters *storedv1.Parameters

	// Address is the node's address, with its network's length. It is first set
	// when the network and the files in /etc are ready. While the links have no
	// address it keeps the last one.
	Address event.Value[netip.Prefix]
}

// Run configures the machine, then keeps Address current until ctx ends.
// Parameters that cannot be applied are fatal.
func (m *Machine) Run(ctx context.Context) error {
	network, err := parseNetwork(m.Parameters.GetNetwork())
	if err != nil {
		return supervisor.Fatal(fmt.Errorf("the node's network parameters: %w", err))
	}
	// Subscribe first, so that no change falls between a look and the wait.
	changes, unsubscribe, err := subscribe()
	if err != nil {
		return fmt.Errorf("watching addresses: %w", err)
	}
	defer unsubscribe()

	if err := setSysctls(); err != nil {
		return err
	}
	if err := network.configure(); err != nil {
		return err
	}
	if err := writeEtc(network); err != nil {
		return err
	}
	for {
		if err := m.refresh(ctx, network); err != nil {
			return err
		}
		select {
		case _, ok := <-changes:
			if !ok {
				return errors.New("the kernel's address notifications ended")
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// refresh publishes the address that the links have now.
func (m *Machine) refresh(ctx context.Context, network *network) error {
	address, err := network.address()
	if err != nil {
		return err
	}
	if !address.IsValid() {
		supervisor.Note(ctx, "waiting for an address")
		return nil
	}
	// The kernel drops a route with the address that it depended on.
	if err := network.route(); err != nil {
		return err
	}
	if err := seedHosts(m.Parameters.GetName(), address.Addr()); err != nil {
		return err
	}
	if address != m.Address.Get() {
		supervisor.Log(ctx).Info("the node has an address", zap.Stringer("address", address))
		m.Address.Set(address)
	}
	supervisor.Note(ctx, address.String())
	supervisor.Healthy(ctx)
	return nil
}

// SetHostname names the node in its own UTS namespace.
func SetHostname(name string) error {
	if err := unix.Sethostname([]byte(name)); err != nil {
		return fmt.Errorf("setting the host name to %q: %w", name, err)
	}
	return nil
}

func subscribe() (changes <-chan netlink.AddrUpdate, unsubscribe func(), err error) {
	updates, done := make(chan netlink.AddrUpdate), make(chan struct{})
	if err := netlink.AddrSubscribe(updates, done); err != nil {
		return nil, nil, err
	}
	return updates, func() {
		close(done)
		// The library's goroutine ends only once its sends have been taken.
		for open := true; open; {
			_, open = <-updates
		}
	}, nil
}

// setSysctls turns on settings that belong to the node's network namespace.
func setSysctls() error {
	for _, name := range []string{
		"ip_forward",                   // pods are routed
		"conf/all/promote_secondaries", // a new address survives the old one's removal
		"conf/all/arp_notify",          // neighbours learn at once that the node is back
	} {
		if err := os.WriteFile("/proc/sys/net/ipv4/"+name, []byte("1"), 0); err != nil {
			return err
		}
	}
	return nil
}

// writeEtc writes resolv.conf and machine-id. The ID follows from the first
// link's hardware address, so it lasts as long as the machine does.
func writeEtc(n *network) error {
	var resolvers []byte
	for _, server := range n.nameservers {
		resolvers = fmt.Appendf(resolvers, "nameserver %s\n", server)
	}
	return errors.Join(
		storage.WriteDerived(resolverFile, resolvers),
		storage.WriteDerived(machineIDFile, machineID(n.links[0].device.Attrs().HardwareAddr)),
	)
}

func machineID(hardware net.HardwareAddr) []byte {
	sum := sha256.Sum256(hardware)
	return fmt.Appendf(nil, "%x\n", sum[:16])
}

// seedHosts writes the first hosts file of a boot. Later ones, which name the
// cluster's members too, are not this package's.
func seedHosts(name string, address netip.Addr) error {
	if _, err := os.Stat(hostsFile); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	hosts := []byte("127.0.0.1 localhost\n::1 localhost\n")
	if name != "" {
		hosts = fmt.Appendf(hosts, "%s %s\n", address, printable(name))
	}
	return storage.WriteDerived(hostsFile, hosts)
}
