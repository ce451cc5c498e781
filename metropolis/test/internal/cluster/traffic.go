package cluster

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"metropolis.local/metropolis/internal/ports"
)

// Its label is not that of RunPod's pods, which have no probe and would refuse its requests.
const replicatedService = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: replicated}}
  template:
    metadata: {labels: {app: replicated}}
    spec:
      containers:
        - name: web
          image: ` + DemoImage + `
          readinessProbe: {httpGet: {path: /hostname, port: 8080}, periodSeconds: 1}
          lifecycle: {preStop: {sleep: {seconds: 3}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec: {minAvailable: 1, selector: {matchLabels: {app: replicated}}}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {type: NodePort, selector: {app: replicated}, ports: [{port: 8080, nodePort: 30080}]}
`

// RunReplicatedService starts two pods that stop as a careful team's would, behind a NodePort.
func (c *Cluster) RunReplicatedService(t *testing.T) {
	t.Helper()
	c.Kubectl(t, "apply --filename", File(t, "web.yaml", replicatedService))
	c.Kubectl(t, "rollout status deployment/web")
}

// Traffic is what users do while nodes reboot in turn: they write to Kubernetes, and call the replicated Service.
type Traffic struct {
	cluster          *Cluster
	writes, requests *Load
	written          []string
}

// StartTraffic calls the Service at each of the nodes.
func (c *Cluster) StartTraffic(t *testing.T, nodes ...string) *Traffic {
	t.Helper()
	tr := &Traffic{cluster: c}
	tr.writes = StartLoad(t, func() error { return tr.write(t.Context()) })
	tr.requests = StartLoad(t, c.serviceCaller(t, nodes))
	return tr
}

// SawNoOutage ends the traffic, and checks that none of it failed and that no write was lost.
func (tr *Traffic) SawNoOutage(t *testing.T) {
	wrote, served := tr.writes.Finish(t), tr.requests.Finish(t)
	t.Logf("%d writes, at most %s apart; %d requests, at most %s apart", wrote.Successes, wrote.LongestGap, served.Successes, served.LongestGap)
	Must(t, errors.Join(append(wrote.Failures, served.Failures...)...))
	MustContain(t, tr.cluster.Kubectl(t, "get configmaps --output name"), tr.written...)
}

// write goes through the floating address. Like any client of a highly available API, it repeats a
// write whose connection ends because the address moves. It fails if that takes as long as a lease of
// the address, which is what losing a controller without notice would cost.
func (tr *Traffic) write(ctx context.Context) (err error) {
	configMaps := tr.cluster.Kubernetes().CoreV1().ConfigMaps(metav1.NamespaceDefault)
	for began := time.Now(); time.Since(began) < 7*time.Second; time.Sleep(50 * time.Millisecond) {
		name := strings.ToLower(rand.Text())
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		_, err = configMaps.Create(ctx, &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		if cancel(); err == nil {
			tr.written = append(tr.written, name)
			return nil
		}
	}
	return err
}

// serviceCaller asks at every node, and needs all but one to answer. So the node that reboots may be
// down, and no other may send the request to a pod that has gone.
func (c *Cluster) serviceCaller(t *testing.T, nodes []string) func() error {
	var urls []string
	for _, name := range nodes {
		urls = append(urls, "http://"+ports.On(c.Node(t, name).Address.String(), 30080)+"/hostname")
	}
	client := &http.Client{Timeout: 5 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	return func() error {
		var failures []error
		for _, url := range urls {
			if response, err := client.Get(url); err != nil {
				failures = append(failures, err)
			} else {
				response.Body.Close()
			}
		}
		if len(failures) > 1 {
			return errors.Join(failures...)
		}
		return nil
	}
}
