package cli

import (
	"crypto/tls"
	"encoding/json"
	"io"
	"log"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// kubernetesState is what the stand-in for the apiserver answers with. No request changes it. Drains and
// cordons depend on what Kubernetes does, so package e2e tests them on a real cluster.
type kubernetesState struct {
	// notReady has the message of each Node that is not Ready, by name.
	notReady map[string]string
	pods     []corev1.Pod
}

func (k *kubernetesState) node(name string) corev1.Node {
	ready := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionTrue}
	if message, ok := k.notReady[name]; ok {
		ready.Status, ready.Message = corev1.ConditionFalse, message
	}
	return corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{ready}}}
}

func (c *cluster) apiServer(config *tls.Config) *http.Server {
	mux := http.NewServeMux()
	for pattern, answer := range map[string]func(*http.Request) any{
		"GET /readyz":          func(*http.Request) any { return "ok" },
		"GET /host":            func(r *http.Request) any { return r.Host },
		"/api/v1/nodes/{name}": func(r *http.Request) any { return c.kube.node(r.PathValue("name")) },
		"GET /api/v1/nodes": func(*http.Request) any {
			var list corev1.NodeList
			for _, node := range c.nodes {
				list.Items = append(list.Items, c.kube.node(node.GetName()))
			}
			return list
		},
		"GET /api/v1/pods": func(*http.Request) any { return corev1.PodList{Items: c.kube.pods} },
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			c.mu.Lock()
			defer c.mu.Unlock()
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(answer(r))
		})
	}
	return &http.Server{Handler: mux, TLSConfig: config, ErrorLog: log.New(io.Discard, "", 0)}
}
