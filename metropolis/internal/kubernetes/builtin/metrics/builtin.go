// Package metrics is the metrics API, which `kubectl top` and HorizontalPodAutoscalers read.
//
//	request ─► aggregator ─► this group, in the apiserver ─► the kubelets of the pods that were asked for
//
// It has no process and no APIService, and nothing runs between requests. The aggregator serves an
// APIService before it asks the server behind it, so a chart's metrics-server takes over by being installed.
package metrics

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/registry/rest"
	"k8s.io/apiserver/pkg/server"
	rbac "k8s.io/client-go/applyconfigurations/rbac/v1"
	"k8s.io/client-go/kubernetes"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"

	"metropolis.local/metropolis/internal/kubernetes/builtin"
	pb "metropolis.local/proto/metropolis/v1"
)

// Builtin is the metrics API.
func Builtin() builtin.Builtin {
	return builtin.Builtin{
		Name: "metrics",
		Off:  (*pb.ClusterSettings_Builtins).GetDisableMetrics,
		Objects: []runtime.ApplyConfiguration{
			rbac.ClusterRole("metropolis:metrics-reader").
				WithLabels(map[string]string{"rbac.authorization.k8s.io/aggregate-to-view": "true"}).
				WithRules(builtin.Read(metricsv1beta1.GroupName, "pods", "nodes")),
		},
		APIServer: install,
	}
}

// install serves only the version that metrics-server does. A second one would stay ours after that had taken over.
func install(api builtin.APIServer) error {
	loopback, err := kubernetes.NewForConfig(api.Server.LoopbackClientConfig)
	if err != nil {
		return err
	}
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, schema.GroupVersion{Version: "v1"})
	if err := metricsv1beta1.AddToScheme(scheme); err != nil {
		return err
	}
	core := api.Informers.Core().V1()
	source := &kubelets{nodes: core.Nodes().Lister(), fetch: throughAPI(loopback), recent: map[string]*sample{}}
	group := server.NewDefaultAPIGroupInfo(metricsv1beta1.GroupName, scheme, metav1.ParameterCodec, serializer.NewCodecFactory(scheme))
	group.VersionedResourcesStorageMap[metricsv1beta1.SchemeGroupVersion.Version] = map[string]rest.Storage{
		"nodes": nodeStorage{source},
		"pods":  podStorage{source, core.Pods().Lister()},
	}
	return api.Server.InstallAPIGroup(&group)
}
