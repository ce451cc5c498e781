package worker

import (
	"context"
	"fmt"
	"net"
	"os"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/supervisor"
)

const (
	containerdConfigFile = runDir + "/containerd.toml"

	// These are containerd's defaults, which charts and cAdvisor rely on.
	containerdRoot   = "/var/lib/containerd"
	containerdState  = "/run/containerd"
	containerdSocket = containerdState + "/containerd.sock"
	nriDir           = "/run/nri"

	pauseImage = "metropolis.local/pause:1"
)

// containerdConfig holds what differs from containerd's defaults. Its own types
// for this are internal.
type containerdConfig struct {
	Version         int      `toml:"version"`
	OOMScore        int      `toml:"oom_score"`
	RequiredPlugins []string `toml:"required_plugins"`
	DisabledPlugins []string `toml:"disabled_plugins"`
	Debug           struct {
		Format string `toml:"format"`
	} `toml:"debug"`
	Plugins struct {
		Images  criImages  `toml:"io.containerd.cri.v1.images"`
		Runtime criRuntime `toml:"io.containerd.cri.v1.runtime"`
	} `toml:"plugins"`
}

type criImages struct {
	Snapshotter  string            `toml:"snapshotter"`
	PinnedImages map[string]string `toml:"pinned_images"`
	LocalPull    bool              `toml:"use_local_image_pull"`
	SyncLayers   bool              `toml:"image_pull_with_sync_fs"`
	Registry     criRegistry       `toml:"registry"`
}

type criRuntime struct {
	RestrictOOMScore bool `toml:"restrict_oom_score_adj"`
	CNI              struct {
		BinDirs          []string `toml:"bin_dirs"`
		InternalLoopback bool     `toml:"use_internal_loopback"`
	} `toml:"cni"`
}

func serveContainerd(ctx context.Context, w *Worker) error {
	if err := w.configureContainerd(); err != nil {
		return err
	}
	return w.runContainerd(ctx)
}

func (w *Worker) configureContainerd() error {
	snapshotter, err := chooseSnapshotter()
	if err != nil {
		return err
	}
	if err := configureRegistries(registriesDir, w.Settings.GetRegistries()); err != nil {
		return err
	}
	c := containerdConfig{
		Version:         4,
		RequiredPlugins: []string{"io.containerd.grpc.v1.cri"},
		DisabledPlugins: []string{"io.containerd.internal.v1.opt"}, // it writes to /opt
	}
	c.Debug.Format = "json"
	c.Plugins.Images = criImages{
		Snapshotter:  snapshotter,
		PinnedImages: map[string]string{"sandbox": pauseImage},
		// A power cut must not leave empty files in a layer that counts as
		// unpacked. Pulls through the transfer service are never synced.
		SyncLayers: true,
		LocalPull:  true,
		Registry:   criRegistry{HostsDir: registriesDir},
	}
	c.Plugins.Runtime.CNI.BinDirs = []string{cniPluginDir, addedCNIPluginDir}
	c.Plugins.Runtime.CNI.InternalLoopback = true // one program fewer for each pod
	privileged, err := mayLowerOOMScore()
	if err != nil {
		return err
	}
	if privileged {
		c.OOMScore = -999
	} else {
		c.Plugins.Runtime.RestrictOOMScore = true // or no sandbox would start
	}
	data, err := toml.Marshal(c)
	if err != nil {
		return fmt.Errorf("encoding %s: %w", containerdConfigFile, err)
	}
	return storage.WriteDerived(containerdConfigFile, data)
}

// chooseSnapshotter prefers overlays, which cannot be stored on an overlay, as
// they would be in a local cluster that itself runs in a container.
func chooseSnapshotter() (string, error) {
	if err := os.MkdirAll(containerdRoot, 0o711); err != nil {
		return "", err
	}
	var fs unix.Statfs_t
	if err := unix.Statfs(containerdRoot, &fs); err != nil {
		return "", fmt.Errorf("examining %s: %w", containerdRoot, err)
	}
	if fs.Type == unix.OVERLAYFS_SUPER_MAGIC {
		return "native", nil
	}
	return "overlayfs", nil
}

func mayLowerOOMScore() (bool, error) {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return false, fmt.Errorf("reading this process's capabilities: %w", err)
	}
	return sets[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0, nil
}

// runContainerd is healthy once containerd has found its pods again and serves CRI.
func (w *Worker) runContainerd(ctx context.Context) error {
	proxy, err := proxyEnv(w.Settings.GetProxy())
	if err != nil {
		return err
	}
	p := component("containerd", "--config="+containerdConfigFile)
	p.Env = append(p.Env, proxy...)
	p.Parse = supervisor.ParseJSON
	p.Ready = func(ctx context.Context) error {
		// gRPC would write each failure to dial to standard error.
		conn, err := new(net.Dialer).DialContext(ctx, "unix", containerdSocket)
		if err != nil {
			return err
		}
		_ = conn.Close()
		return withCRI(func(runtime cri.RuntimeServiceClient) error {
			_, err := runtime.Status(ctx, &cri.StatusRequest{})
			return err
		})
	}
	return p.Run(ctx)
}

// withCRI calls f on a new connection, which has no backoff to sit out.
func withCRI(f func(cri.RuntimeServiceClient) error) error {
	conn, err := dialCRI()
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	return f(cri.NewRuntimeServiceClient(conn))
}

func dialCRI() (*grpc.ClientConn, error) {
	return grpc.NewClient("unix://"+containerdSocket, grpc.WithTransportCredentials(insecure.NewCredentials()))
}
