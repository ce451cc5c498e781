//go:build linux

// Metropolis is a node's init, and every long-running program on it. It picks
// which to be from the name it is started under, so that the programs share one
// copy of their code in memory and still stop and fail as separate processes.
package main

import (
	"context"
	"os"
	"path/filepath"
	_ "time/tzdata" // CronJobs name time zones, and a node has no zone files.

	"go.etcd.io/etcd/server/v3/etcdmain"
	"k8s.io/component-base/cli"
	_ "k8s.io/component-base/logs/json/register"          // --logging-format=json
	_ "k8s.io/component-base/metrics/prometheus/clientgo" // API client metrics
	_ "k8s.io/component-base/metrics/prometheus/version"  // kubernetes_build_info
	apiserver "k8s.io/kubernetes/cmd/kube-apiserver/app"
	controllermanager "k8s.io/kubernetes/cmd/kube-controller-manager/app"
	proxy "k8s.io/kubernetes/cmd/kube-proxy/app"
	scheduler "k8s.io/kubernetes/cmd/kube-scheduler/app"
	kubelet "k8s.io/kubernetes/cmd/kubelet/app"

	"metropolis.local/metropolis/node"
)

func main() {
	node.PrepareProcess()
	name := filepath.Base(os.Args[0])
	// Otherwise top and the kernel's log call every program "exe". This fails
	// for a machine's init, which has no /proc yet and the right name already.
	_ = os.WriteFile("/proc/self/comm", []byte(name), 0)
	os.Exit(run(name))
}

func run(name string) int {
	switch name {
	case "etcd":
		etcdmain.Main(os.Args)
		return 0
	case "containerd":
		return runContainerd()
	case "kube-apiserver":
		return cli.Run(apiserver.NewAPIServerCommand())
	case "kube-controller-manager":
		return cli.Run(controllermanager.NewControllerManagerCommand())
	case "kube-scheduler":
		return cli.Run(scheduler.NewSchedulerCommand())
	case "kubelet":
		return cli.Run(kubelet.NewKubeletCommand(context.Background()))
	case "kube-proxy":
		return cli.Run(proxy.NewProxyCommand())
	default:
		return node.Main(name)
	}
}
