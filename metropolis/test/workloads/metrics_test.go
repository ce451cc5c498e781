package workloads

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"sigs.k8s.io/yaml"

	"metropolis.local/metropolis/test/internal/cluster"
	"metropolis.local/metropolis/test/internal/standin"
)

func (s conventions) metrics(t *testing.T) {
	s.apply(t, `{apiVersion: apps/v1, kind: Deployment, metadata: {name: scaled}, spec: {selector: {matchLabels: {app: scaled}},
		template: {metadata: {labels: {app: scaled}}, spec: {containers: [{name: c, image: %q}]}}}}
---
{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: scaled}, spec: {maxReplicas: 2,
		scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: scaled},
		metrics: [{type: Resource, resource: {name: memory, target: {type: AverageValue, averageValue: 1Ki}}}]}}`, cluster.DemoImage)
	s.awaitOutput(t, "top pods", "client", "scaled-")
	s.awaitOutput(t, "top nodes --no-headers", "node-1", "node-2", "Mi")
	cluster.MustContain(t, s.Kubectl(t, "get podmetrics client"), "MEMORY", "client")
	s.awaitOutput(t, "get deployment scaled --output jsonpath={.spec.replicas}", "2")

	// The aggregator answers for an APIService, even one with nothing behind it.
	s.apply(t, `{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1beta1.metrics.k8s.io}, spec: {group: metrics.k8s.io, version: v1beta1,
		service: {namespace: kube-system, name: metrics-server}, insecureSkipTLSVerify: true, groupPriorityMinimum: 100, versionPriority: 100}}`)
	cluster.Eventually(t, "a chart's server to take over", func() error {
		_, err := s.TryKubectl("get --raw /apis/metrics.k8s.io/v1beta1/nodes")
		return cluster.Contains(cmp.Or(err, errors.New("it answers")).Error(), "ServiceUnavailable")
	})
	s.Kubectl(t, "delete apiservice v1beta1.metrics.k8s.io")
	s.awaitOutput(t, "top pod client", "client")
}

// kubeletJob verifies the kubelets as the stock metrics-server does: by their addresses, with the pod's CA file.
const kubeletJob = `
job_name: kubelet
scheme: https
metrics_path: /metrics/resource
authorization: {credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token}
tls_config: {ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt}
static_configs: [{targets: ["%s:10250"]}]
`

// prometheusPod has the right to kubelets' metrics, and the mounts, that kube-prometheus-stack gives its own.
const prometheusPod = `
{apiVersion: v1, kind: ServiceAccount, metadata: {name: prometheus}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: prometheus}, rules: [
	{apiGroups: [""], resources: [nodes/metrics], verbs: [get]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: prometheus},
	subjects: [{kind: ServiceAccount, name: prometheus, namespace: default}], roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: prometheus}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: prometheus}, data: {prometheus.yml: %q}}
---
{apiVersion: v1, kind: Pod, metadata: {name: prometheus}, spec: {serviceAccountName: prometheus, securityContext: {runAsUser: 1000},
	volumes: [{name: config, configMap: {name: prometheus}}, {name: secret, secret: {secretName: %s}}],
	containers: [{name: c, image: prometheus, args: [--config.file=/config/prometheus.yml, --storage.tsdb.path=/tmp/data],
		volumeMounts: [{name: config, mountPath: /config}, {name: secret, mountPath: /etc/prometheus/secrets/%[2]s}]}]}}`

// prometheus follows docs/monitoring.md, with the scrape configs of its values file.
func (s conventions) prometheus(t *testing.T) {
	file, err := os.ReadFile("../../../docs/monitoring/kube-prometheus-stack.yaml")
	cluster.Must(t, err)
	var values struct {
		Prometheus struct {
			PrometheusSpec struct {
				Secrets                 []string
				AdditionalScrapeConfigs []any
			}
		}
	}
	var kubelets any
	cluster.Must(t, errors.Join(yaml.Unmarshal(file, &values), yaml.Unmarshal(fmt.Appendf(nil, kubeletJob, s.Node(t, "node-1").Address), &kubelets)))
	spec := values.Prometheus.PrometheusSpec
	config, err := yaml.Marshal(map[string]any{"global": map[string]string{"scrape_interval": "5s"}, "scrape_configs": append(spec.AdditionalScrapeConfigs, kubelets)})
	cluster.Must(t, err)

	program := standin.Files{}
	program.AddProgram(t, "prometheus", standin.Tool(t, "../prometheus"))
	standin.Busybox(t).With(t, program).Running("prometheus", "").Load(t, s.Cluster, "prometheus")
	credentials := filepath.Join(t.TempDir(), "credentials")
	s.Metroctl(t, "monitoring export", credentials)
	s.Kubectl(t, "create secret generic", spec.Secrets[0], "--from-file", credentials)
	s.apply(t, prometheusPod, config, spec.Secrets[0])
	s.Kubectl(t, lookup+"kubernetes.default.svc.cluster.local.")

	for _, query := range []string{
		`count(up == 1) == 8`, `up{job="kube-controller-manager"} == 1`, `scheduler_pending_pods{job="kube-scheduler"}`,
		`etcd_server_has_leader{job="kube-etcd"}`, `kubeproxy_sync_proxy_rules_duration_seconds_count{job="kube-proxy"}`,
		`coredns_dns_requests_total{instance="node-2"} > 0`, `node_memory_working_set_bytes{job="kubelet"}`,
	} {
		s.awaitOutput(t, "get --raw /api/v1/namespaces/default/pods/prometheus:9090/proxy/api/v1/query?query="+url.QueryEscape(query), `"value"`)
	}
}
