package endpoints

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"metropolis.local/metropolis/internal/kubernetes/fakeapi"
)

func endpoint(pod, node string, ready bool) discoveryv1.Endpoint {
	return discoveryv1.Endpoint{TargetRef: &corev1.ObjectReference{UID: types.UID(pod)}, NodeName: &node, Conditions: discoveryv1.EndpointConditions{Ready: &ready}}
}

func slice(service string, endpoints ...discoveryv1.Endpoint) discoveryv1.EndpointSlice {
	labels := map[string]string{discoveryv1.LabelServiceName: service}
	return discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Namespace: "x", Name: service, Labels: labels}, Endpoints: endpoints}
}

func TestNoServiceLosesItsLastEndpoint(t *testing.T) {
	got := dispensable([]discoveryv1.EndpointSlice{
		slice("web", endpoint("web-1", "dead", true), endpoint("both", "dead", true)),
		slice("web", endpoint("web-2", "alive", true)),
		slice("admin", endpoint("both", "dead", true)),
		slice("db", endpoint("db-1", "dead", true), endpoint("db-2", "alive", false)),
		slice("cache", endpoint("cache-1", "dead", true), endpoint("cache-2", "dead too", true)),
	}, sets.New("dead", "dead too"))
	if want := sets.New[types.UID]("web-1"); !got.Equal(want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestADepartureDeletesOnlyWhatIsReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := fakeapi.New(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node"}}, new(slice("web", endpoint("bare", "node", true))))
		for name, owner := range map[string]string{"bare": "", "agent": "DaemonSet", "web": "ReplicaSet", "db": "StatefulSet", "done": "Job"} {
			pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "x", Name: name, UID: types.UID(name)}, Spec: corev1.PodSpec{NodeName: "node"}}
			pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
			if owner != "" {
				pod.OwnerReferences = []metav1.OwnerReference{{Kind: owner, Controller: new(true)}}
			}
			if name == "done" {
				pod.Status = corev1.PodStatus{Phase: corev1.PodSucceeded}
			}
			if err := api.Tracker().Add(pod); err != nil {
				t.Fatal(err)
			}
		}
		// No controller-manager runs here, so each wait takes its longest.
		began := time.Now()
		err := Departure{Node: "node", Reader: api, Kubelet: api}.Begin(t.Context())
		if took := time.Since(began); err != nil || took < taintTimeout+slicesTimeout+propagation || took >= 10*time.Second {
			t.Errorf("Begin took %v: %v", took, err)
		}
		pods, err := podsOn(t.Context(), api, "node")
		var left []string
		for _, pod := range pods {
			if left = append(left, pod.Name); isReady(&pod) {
				t.Errorf("%s is still ready", pod.Name)
			}
		}
		if slices.Sort(left); err != nil || !slices.Equal(left, []string{"agent", "bare", "done"}) {
			t.Errorf("%q are left: %v", left, err)
		}
	})
}
