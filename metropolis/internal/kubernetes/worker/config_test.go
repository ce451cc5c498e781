package worker

import (
	"fmt"
	"os"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/util/feature"
	kubeletconfig "k8s.io/kubernetes/pkg/kubelet/apis/config"
	kubeletscheme "k8s.io/kubernetes/pkg/kubelet/apis/config/scheme"
	kubeletvalidation "k8s.io/kubernetes/pkg/kubelet/apis/config/validation"
	"k8s.io/kubernetes/pkg/kubelet/eviction"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
	pb "metropolis.local/proto/metropolis/v1"
)

// reload writes a configuration, and reads it as its component would.
func reload(t *testing.T, config any, decoder runtime.Decoder) runtime.Object {
	path := t.TempDir() + "/config.json"
	must(t, writeJSON(path, config))
	data, err := os.ReadFile(path)
	must(t, err)
	object, err := runtime.Decode(decoder, data)
	must(t, err)
	return object
}

func TestKubeletAcceptsItsConfiguration(t *testing.T) {
	_, codecs, err := kubeletscheme.NewSchemeAndCodecs(serializer.EnableStrict)
	must(t, err)
	written := newWorker().kubeletConfig(credentials.Files{Pair: "/pair.pem", IdentityCA: "/ca.pem"})
	written.FailCgroupV1 = new(false) // The validation looks at this host's cgroups.
	c := reload(t, written, codecs.UniversalDecoder()).(*kubeletconfig.KubeletConfiguration)
	must(t, kubeletvalidation.ValidateKubeletConfiguration(c, feature.DefaultFeatureGate))
	_, err = eviction.ParseThresholdConfig(c.EnforceNodeAllocatable, c.EvictionHard, nil, nil, nil)
	must(t, err)
	if c.ReadOnlyPort != 0 || c.Authentication.Anonymous.Enabled || c.Authorization.Mode != "Webhook" {
		t.Errorf("with defaults applied, the kubelet serves callers that it has not checked: %+v", c)
	}
	if !c.SeccompDefault || c.ContainerLogMaxSize != "10Mi" || c.ContainerLogMaxFiles != 5 {
		t.Errorf("with defaults applied, pods are unconfined or their logs unbounded: %+v", c)
	}
}

func TestAMachineHasUpstreamsValues(t *testing.T) {
	_, codecs, err := kubeletscheme.NewSchemeAndCodecs(serializer.EnableStrict)
	must(t, err)
	for local, want := range map[bool]string{false: "85 80 5% 5m0s true", true: "100 80 1% 30s false"} {
		written := newWorker().kubeletConfig(credentials.Files{})
		if local {
			shareHost(written)
		}
		c := reload(t, written, codecs.UniversalDecoder()).(*kubeletconfig.KubeletConfiguration)
		got := fmt.Sprintf("%d %d %s %s %t", c.ImageGCHighThresholdPercent, c.ImageGCLowThresholdPercent,
			c.EvictionHard["nodefs.inodesFree"], c.EvictionPressureTransitionPeriod.Duration, c.FailSwapOn)
		if got != want {
			t.Errorf("with local being %t, got %s, want %s", local, got, want)
		}
	}
}

func TestPodsAreToldOfTheNameServerThatRuns(t *testing.T) {
	for want, builtins := range map[string]*pb.ClusterSettings_Builtins{
		"10.192.3.1":  nil,
		"192.0.2.10":  {DisablePodNetwork: true},
		"10.224.0.10": {DisableDns: true},
	} {
		w := newWorker()
		w.Settings.Builtins = builtins
		if got := w.kubeletConfig(credentials.Files{}).ClusterDNS[0]; got != want {
			t.Errorf("with %v it is %s, want %s", builtins, got, want)
		}
	}
}
