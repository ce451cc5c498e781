// Package worker serves the KubernetesWorker role.
//
//	kubelet, kube-proxy, dns ──── 127.0.0.1:6445 ────┐
//	                                                 ├─ apiproxy ─ the apiservers
//	pods ─ `kubernetes` Service ─ gateway:6445 ──────┘
//
// Pods belong to their shims, not to any process that is supervised here. So
// containerd, the kubelet and the whole Worker can stop, crash and start again
// without touching one. Only [Teardown] and the node's going down end them.
package worker

import (
	"context"
	"net/netip"
	"os"

	"k8s.io/client-go/rest"

	"metropolis.local/metropolis/internal/kubernetes/credentials"
	"metropolis.local/metropolis/internal/kubernetes/volumes"
	"metropolis.local/metropolis/internal/storage"
	"metropolis.local/pkg/event"
	"metropolis.local/pkg/supervisor"
	pb "metropolis.local/proto/metropolis/v1"
)

// runDir holds the worker's derived files. It is made before anything starts
// and removed after everything has gone.
const runDir = storage.RunDir + "/worker"

// Worker is the configuration of the role on one node.
type Worker struct {
	NodeID, Name string
	Address      netip.Addr
	PodCIDR      netip.Prefix // this node's part of the pod range
	Settings     *pb.ClusterSettings
	Curator      pb.CuratorClient
	Backends     *event.Value[*pb.Backends]
	// Halting, if not nil, is set when the node is about to go down.
	Halting *event.Value[bool]
}

// Run serves the role until ctx ends, and is healthy once the kubelet is.
// Pods run on after that. Once Halting is set it stops the kubelet, then the
// pods, which keep their DNS and API meanwhile, and returns nil.
func (w *Worker) Run(ctx context.Context) error {
	if err := w.configureCNI(); err != nil {
		return err
	}
	if err := w.configureContainerd(); err != nil {
		return err
	}
	if err := w.routeServices(); err != nil {
		return err
	}
	containerd := supervisor.Start(ctx, "containerd", w.runContainerd)
	serving, halt := context.WithCancel(ctx)
	defer halt()
	if w.Halting != nil {
		go func() {
			_, _ = w.Halting.Await(serving, nil) // Either end is the end of serving.
			halt()
		}()
	}
	if err := w.serve(serving, containerd); ctx.Err() != nil || serving.Err() == nil {
		return err
	}
	if err := containerd.Ready(ctx); err != nil {
		return err
	}
	return stopPods(ctx)
}

// serve starts the rest, and waits for ctx to end. Only the kubelet and kube-proxy end with it.
func (w *Worker) serve(ctx context.Context, containerd *supervisor.Child) error {
	images := supervisor.Start(ctx, "images", after(containerd, importImages))
	var api event.Value[*rest.Config]
	if !w.Settings.GetBuiltins().GetDisableDns() {
		supervisor.Start(ctx, "dns", w.nameServer(&api))
	}
	if err := w.startPolicy(ctx, &api); err != nil {
		return err
	}

	var issued event.Value[identities]
	supervisor.Start(ctx, "credentials", func(ctx context.Context) error { return w.keepIdentities(ctx, &issued) })
	supervisor.Note(ctx, "waiting for certificates")
	ids, err := issued.Await(ctx, nil)
	if err != nil {
		return err
	}
	if err := w.passOnMetrics(ctx, ids.agent); err != nil {
		return err
	}
	proxy := &apiProxy{backends: w.Backends, gateway: w.gateway(), identity: ids.agent}
	supervisor.Start(ctx, "apiproxy", proxy.run)
	supervisor.Start(ctx, "redirect", w.redirect)

	// Kubernetes' clients back off for up to 30 s from an API that is not there
	// yet, so starting them sooner would make them later.
	supervisor.Note(ctx, "waiting for an apiserver")
	if err := proxy.awaitAPI(ctx); err != nil {
		return err
	}
	supervisor.Note(ctx, "")
	api.Set(ids.agent.RESTConfig(apiURL()))
	kubelet := supervisor.Start(ctx, "kubelet", after(images, w.kubelet(ids.kubeletClient, ids.kubeletServing)))
	proxier := supervisor.Start(ctx, "kube-proxy", after(kubelet, w.kubeProxy(ids.kubeProxy)))
	defer kubelet.Stop()
	defer proxier.Stop() // Its rules stay.
	// With the feature off, the volumes that exist must still mount and unmount.
	if !w.Settings.GetBuiltins().GetDisableVolumes() || volumes.Exist() {
		supervisor.Start(ctx, "volumes", w.volumes(ids))
	}
	if !w.Settings.GetBuiltins().GetDisableLoadBalancer() {
		supervisor.Start(ctx, "load-balancer", after(kubelet, withClient(&api, w.announce)))
	}
	if err := kubelet.Ready(ctx); err != nil {
		return err
	}
	return supervisor.Wait(ctx)
}

// after returns a service that runs s once its dependency is ready.
func after(dependency *supervisor.Child, s supervisor.Service) supervisor.Service {
	return func(ctx context.Context) error {
		if err := dependency.Ready(ctx); err != nil {
			return err
		}
		return s(ctx)
	}
}

type identities struct {
	agent, kubeletClient, kubeletServing, kubeProxy credentials.Files
}

// keepIdentities obtains all of the worker's certificates in one place, so that
// a component can restart while no curator answers.
func (w *Worker) keepIdentities(ctx context.Context, issued *event.Value[identities]) error {
	source := credentials.Source{Curator: w.Curator, Address: w.Address, Dir: runDir + "/credentials"}
	var ids identities
	for _, want := range []struct {
		id    pb.KubernetesIdentity
		files *credentials.Files
	}{
		{pb.KubernetesIdentity_KUBERNETES_IDENTITY_WORKER_AGENT, &ids.agent},
		{pb.KubernetesIdentity_KUBERNETES_IDENTITY_KUBELET_CLIENT, &ids.kubeletClient},
		{pb.KubernetesIdentity_KUBERNETES_IDENTITY_KUBELET_SERVING, &ids.kubeletServing},
		{pb.KubernetesIdentity_KUBERNETES_IDENTITY_KUBE_PROXY, &ids.kubeProxy},
	} {
		files, err := source.Keep(ctx, want.id)
		if err != nil {
			return err
		}
		*want.files = files
	}
	issued.Set(ids)
	return supervisor.Wait(ctx)
}

// component describes a program of the multi-call binary.
func component(args ...string) supervisor.Process {
	return supervisor.Process{Path: "/proc/self/exe", Args: args, Env: os.Environ()}
}
