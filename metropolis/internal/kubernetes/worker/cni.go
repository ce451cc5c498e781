package worker

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"strings"

	"metropolis.local/metropolis/internal/network/mesh"
	"metropolis.local/metropolis/internal/ports"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
)

const (
	cniConfigFile = "/etc/cni/net.d/10-metropolis.conflist"

	// The standard directory is writable, and is left to other pod networks.
	cniPluginDir      = "/usr/libexec/cni"
	addedCNIPluginDir = "/opt/cni/bin"

	// Leases are on tmpfs, so that they end with the pods in a power cut.
	leaseDir = runDir + "/leases"
)

type cniNetwork struct {
	CNIVersion string      `json:"cniVersion"`
	Name       string      `json:"name"`
	Plugins    []cniPlugin `json:"plugins"`
}

type cniPlugin struct {
	Type         string          `json:"type"`
	MTU          int             `json:"mtu,omitzero"`
	IPAM         cniIPAM         `json:"ipam,omitzero"`
	Backend      string          `json:"backend,omitzero"`
	Conditions   []string        `json:"conditionsV4,omitzero"`
	Capabilities map[string]bool `json:"capabilities,omitzero"`
}

type cniIPAM struct {
	Type    string       `json:"type"`
	DataDir string       `json:"dataDir"`
	Ranges  [][]cniRange `json:"ranges"`
	Routes  []cniRoute   `json:"routes"`
}

type cniRange struct {
	Subnet  netip.Prefix `json:"subnet"`
	Gateway netip.Addr   `json:"gateway"`
}

type cniRoute struct {
	Destination string `json:"dst"`
}

// gateway is this node's address as its pods see it.
func (w *Worker) gateway() netip.Addr {
	if w.Settings.GetBuiltins().GetDisablePodNetwork() {
		return w.Address
	}
	return mesh.Gateway(w.PodCIDR)
}

// keepCNI has new pods follow the MTU of the node's link.
func (w *Worker) keepCNI(ctx context.Context) error {
	if w.Settings.GetBuiltins().GetDisablePodNetwork() {
		// Other pod networks bring their own configuration, but expect a node that forwards.
		return os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600)
	}
	return mesh.AtEachMTU(ctx, w.Address, func(ctx context.Context, mtu int) error {
		if err := w.configureCNI(mtu); err != nil {
			return err
		}
		return supervisor.Wait(ctx)
	})
}

// configureCNI gives each pod a routed veth. Reaching other nodes, and
// masquerading, are podnet's.
func (w *Worker) configureCNI(mtu int) error {
	return writeJSON(cniConfigFile, cniNetwork{
		CNIVersion: "1.0.0",
		Name:       "metropolis",
		Plugins: []cniPlugin{
			{Type: "ptp", MTU: mtu, IPAM: cniIPAM{
				Type:    "host-local",
				DataDir: leaseDir,
				Ranges:  [][]cniRange{{{Subnet: w.PodCIDR, Gateway: w.gateway()}}},
				Routes:  []cniRoute{{Destination: "0.0.0.0/0"}},
			}},
			{Type: "portmap", Backend: "nftables", Conditions: w.hostPortConditions(), Capabilities: map[string]bool{"portMappings": true}},
		},
	})
}

// hostPortConditions keep a hostPort, which would catch all that is sent to a local address, from what is
// not the node's to publish: the pods' gateway, the API's address, and its own calls on loopback.
func (w *Worker) hostPortConditions() []string {
	foreign := []string{w.Settings.GetNetwork().GetPodCidr(), kubeletAPIHost}
	if floating := w.Settings.GetApi().GetAddress(); floating != "" {
		foreign = append(foreign, floating)
	}
	var own []string
	for _, port := range ports.OnLoopback() {
		own = append(own, fmt.Sprintf("%s . %d", localhost, port))
	}
	return []string{"ip daddr != { " + strings.Join(foreign, ", ") + " }", "ip daddr . th dport != { " + strings.Join(own, ", ") + " }"}
}

func writeJSON(path string, v any) error {
	data, err := json.MarshalIndent(v, "", "  ")
	if err != nil {
		return fmt.Errorf("encoding %s: %w", path, err)
	}
	return storage.WriteDerived(path, data)
}
