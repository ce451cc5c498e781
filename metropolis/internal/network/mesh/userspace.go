package mesh

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/conn"
	wireguard "golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"metropolis.local/metropolis/internal/ports"
)

// userspace is wireguard-go on a TUN link.
type userspace struct{ device *wireguard.Device }

func openUserspace(log *zap.Logger, key wgtypes.Key, mtu int) (device, error) {
	link, err := openTUN(mtu)
	if err != nil {
		return nil, fmt.Errorf("the kernel has no WireGuard, and creating a TUN link failed: %w", err)
	}
	// wireguard-go reports some errors once a packet.
	log = log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core {
		return zapcore.NewSamplerWithOptions(core, time.Minute, 1, 0)
	}))
	logger := &wireguard.Logger{Verbosef: wireguard.DiscardLogf, Errorf: log.Sugar().Warnf}
	dev := wireguard.NewDevice(link, ipv4Bind{conn.NewStdNetBind()}, logger)
	err = dev.IpcSet(fmt.Sprintf("private_key=%x\nlisten_port=%d\n", key[:], ports.WireGuard))
	if err == nil {
		err = dev.Up()
	}
	if err != nil {
		dev.Close()
		return nil, fmt.Errorf("starting wireguard-go: %w", err)
	}
	return userspace{dev}, nil
}

// openTUN differs from tun.CreateTUN in that nothing polls the link's state
// and turns the device on and off behind our back.
func openTUN(mtu int) (tun.Device, error) {
	request, err := unix.NewIfreq(linkName)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("opening /dev/net/tun: %w", err)
	}
	err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	if err == nil {
		err = netlink.LinkSetMTU(&netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: linkName}}, mtu)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	link, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	return link, err
}

// ipv4Bind does not read the IPv6 socket, for which wireguard-go would set
// aside 8 MiB of buffers.
type ipv4Bind struct{ conn.Bind }

func (b ipv4Bind) Open(port uint16) ([]conn.ReceiveFunc, uint16, error) {
	receivers, port, err := b.Bind.Open(port)
	if err != nil {
		return nil, 0, err
	}
	return receivers[:1], port, nil
}

func (userspace) String() string { return "wireguard-go" }

func (userspace) peers() (map[wgtypes.Key]peer, error) { return nil, nil }

// configure speaks WireGuard's text protocol, in the parts that changes uses.
func (u userspace) configure(peers []wgtypes.PeerConfig) error {
	var text strings.Builder
	for _, p := range peers {
		fmt.Fprintf(&text, "public_key=%x\n", p.PublicKey[:])
		if p.Remove {
			text.WriteString("remove=true\n")
		}
		if p.Endpoint != nil {
			fmt.Fprintf(&text, "endpoint=%s\n", p.Endpoint)
		}
		if p.PersistentKeepaliveInterval != nil {
			fmt.Fprintf(&text, "persistent_keepalive_interval=%d\n", *p.PersistentKeepaliveInterval/time.Second)
		}
		if p.ReplaceAllowedIPs {
			text.WriteString("replace_allowed_ips=true\n")
		}
		for _, allowed := range p.AllowedIPs {
			fmt.Fprintf(&text, "allowed_ip=%s\n", &allowed)
		}
	}
	return u.device.IpcSet(text.String())
}

func (u userspace) failed() <-chan struct{} { return u.device.Wait() }

func (u userspace) close() error {
	u.device.Close()
	return nil
}
