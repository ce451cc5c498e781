package cli

import (
	"crypto/tls"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// kubernetesState is as much of Kubernetes as draining meets. Pods behave as their names say.
type kubernetesState struct {
	nodes map[string]*corev1.Node
	pods  []corev1.Pod
}

const (
	plainPod   = "plain"
	daemonPod  = "daemon"  // belongs to a DaemonSet
	guardedPod = "guarded" // has a disruption budget with no room
	pinnedPod  = "pinned"  // is replaced on the same node
	slowPod    = "slow"    // never finishes stopping
)

func newKubernetesState() kubernetesState {
	return kubernetesState{nodes: map[string]*corev1.Node{}}
}

func (k *kubernetesState) node(name string) *corev1.Node {
	if k.nodes[name] == nil {
		k.nodes[name] = &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Status:     corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
		}
	}
	return k.nodes[name]
}

func (c *cluster) runPods(names ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range names {
		owner := metav1.OwnerReference{APIVersion: "apps/v1", Kind: "ReplicaSet", Name: name, Controller: new(true)}
		if name == daemonPod {
			owner.Kind = "DaemonSet"
		}
		meta := metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name), OwnerReferences: []metav1.OwnerReference{owner}}
		c.kube.pods = append(c.kube.pods, corev1.Pod{ObjectMeta: meta})
	}
}

func (k *kubernetesState) deletePod(r *http.Request) any {
	i := slices.IndexFunc(k.pods, func(pod corev1.Pod) bool { return pod.Name == r.PathValue("name") })
	switch pod := &k.pods[i]; pod.Name {
	case pinnedPod:
		pod.UID += "+"
	case slowPod:
		pod.DeletionTimestamp = new(metav1.Now())
	default:
		k.pods = slices.Delete(k.pods, i, i+1)
	}
	return metav1.Status{Status: metav1.StatusSuccess}
}

func (k *kubernetesState) evictPod(r *http.Request) any {
	if r.PathValue("name") != guardedPod {
		return k.deletePod(r)
	}
	refusal := apierrors.NewTooManyRequests("Cannot evict pod.", 0).Status()
	refusal.Details.Causes = []metav1.StatusCause{{Type: policyv1.DisruptionBudgetCause, Message: "The disruption budget guard needs 1 healthy pods"}}
	return refusal
}

func (k *kubernetesState) patchNode(r *http.Request) any {
	node := k.node(r.PathValue("name"))
	if err := json.NewDecoder(r.Body).Decode(node); err != nil {
		return apierrors.NewBadRequest(err.Error()).Status()
	}
	for key, value := range node.Annotations {
		if value == "" {
			delete(node.Annotations, key)
		}
	}
	return node
}

func (c *cluster) apiServer(config *tls.Config) *http.Server {
	mux := http.NewServeMux()
	for pattern, answer := range map[string]func(*http.Request) any{
		"GET /readyz":                func(*http.Request) any { return "ok" },
		"GET /host":                  func(r *http.Request) any { return r.Host },
		"GET /api/v1/nodes/{name}":   func(r *http.Request) any { return c.kube.node(r.PathValue("name")) },
		"PATCH /api/v1/nodes/{name}": c.kube.patchNode,
		"GET /api/v1/pods":           func(*http.Request) any { return corev1.PodList{Items: c.kube.pods} },
		"DELETE /api/v1/namespaces/default/pods/{name}":          c.kube.deletePod,
		"POST /api/v1/namespaces/default/pods/{name}/eviction":   c.kube.evictPod,
		"GET /apis/apps/v1/namespaces/default/daemonsets/{name}": func(*http.Request) any { return appsv1.DaemonSet{} },
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			c.mu.Lock()
			defer c.mu.Unlock()
			w.Header().Set("Content-Type", "application/json")
			reply := answer(r)
			if status, ok := reply.(metav1.Status); ok && status.Code != 0 {
				status.Kind, status.APIVersion = "Status", "v1"
				w.WriteHeader(int(status.Code))
				reply = status
			}
			_ = json.NewEncoder(w).Encode(reply)
		})
	}
	return &http.Server{Handler: mux, TLSConfig: config, ErrorLog: log.New(io.Discard, "", 0)}
}

// wantKubernetes checks whether a Node is cordoned, and which pods are left.
func (c *cluster) wantKubernetes(node string, cordoned bool, pods ...string) {
	c.t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	var left []string
	for _, pod := range c.kube.pods {
		left = append(left, pod.Name)
	}
	if got := c.kube.node(node).Spec.Unschedulable; got != cordoned || !slices.Equal(left, pods) {
		c.t.Errorf("%s is cordoned=%v with pods %v, want %v and %v", node, got, left, cordoned, pods)
	}
}
