package bench

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"metropolis.local/metropolis/test/internal/cluster"
)

// connect returns a client that keeps its connection, and holds nothing back.
func connect(config *rest.Config) kubernetes.Interface {
	config.QPS, config.ContentType = -1, runtime.ContentTypeProtobuf
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return kubernetes.NewForConfigOrDie(config)
}

func awaitNodeReady(t *testing.T, kube kubernetes.Interface, name string) {
	t.Helper()
	await(t, name+" to be Ready", func() error {
		// Without this, the client would sleep for as long as a starting apiserver tells it to.
		var node corev1.Node
		err := kube.CoreV1().RESTClient().Get().Resource("nodes").Name(name).MaxRetries(0).Do(t.Context()).Into(&node)
		if err == nil && !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		}) {
			return fmt.Errorf("its conditions are %v", node.Status.Conditions)
		}
		return err
	})
}

// runPods creates pods of the demo image, and waits until all are Ready.
func runPods(t *testing.T, kube kubernetes.Interface, name string, count int) {
	t.Helper()
	pods := kube.CoreV1().Pods(metav1.NamespaceDefault)
	before, err := pods.List(t.Context(), metav1.ListOptions{})
	must(t, err)
	for i := range count {
		// The first has to wait for the default ServiceAccount.
		await(t, "a pod to be admitted", func() error {
			_, err := pods.Create(t.Context(), &corev1.Pod{
				ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(name, "-", i), Labels: map[string]string{"name": name}},
				Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "demo", Image: cluster.DemoImage}}},
			}, metav1.CreateOptions{})
			return err
		})
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Minute)
	defer cancel()
	named := cache.NewFilteredListWatchFromClient(kube.CoreV1().RESTClient(), "pods", metav1.NamespaceDefault, func(options *metav1.ListOptions) {
		options.LabelSelector = "name=" + name
	})
	// This watch resumes: an emulated controller can be slow enough to lose the API's address for a while.
	ready := map[string]bool{}
	_, err = watchtools.Until(ctx, before.ResourceVersion, named, func(event watch.Event) (bool, error) {
		if pod, ok := event.Object.(*corev1.Pod); ok && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
			return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
		}) {
			ready[pod.Name] = true
		}
		return len(ready) == count, nil
	})
	if err != nil {
		t.Fatalf("only %d of %d pods became Ready: %v", len(ready), count, err)
	}
}

// rate returns how many times a second some clients together get their work done.
func rate(t *testing.T, clients int, span time.Duration, work func(client int) error) float64 {
	t.Helper()
	var done atomic.Int64
	var group errgroup.Group
	began := time.Now()
	for client := range clients {
		group.Go(func() error {
			for ; time.Since(began) < span; done.Add(1) {
				if err := work(client); err != nil {
					return err
				}
			}
			return nil
		})
	}
	must(t, group.Wait())
	return float64(done.Load()) / secondsSince(began)
}

// asWorkload returns a client with the token of a ServiceAccount that may edit, since most of an
// apiserver's load comes from pods. The admin's way through the authorizers differs from stock's.
func asWorkload(t *testing.T, admin *rest.Config) kubernetes.Interface {
	const account, namespace = "default", metav1.NamespaceDefault
	kube := connect(admin)
	_, err := kube.RbacV1().RoleBindings(namespace).Create(t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: account},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Name: account}},
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: "edit"},
	}, metav1.CreateOptions{})
	must(t, err)
	token, err := kube.CoreV1().ServiceAccounts(namespace).CreateToken(t.Context(), account, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	must(t, err)
	config := rest.AnonymousClientConfig(admin)
	config.BearerToken = token.Status.Token
	kube = connect(config)
	await(t, "the role to be granted", func() error {
		_, err := kube.CoreV1().ConfigMaps(namespace).List(t.Context(), metav1.ListOptions{})
		return err
	})
	return kube
}

// requestRates has each of 16 clients rewrite a ConfigMap of 1 KiB, and then read it.
func requestRates(t *testing.T, kube kubernetes.Interface) (writes, reads float64) {
	const clients, span = 16, 4 * time.Second
	ctx, api := context.Background(), kube.CoreV1().ConfigMaps(metav1.NamespaceDefault)
	var held [clients]*corev1.ConfigMap
	var err error
	for i := range held {
		held[i], err = api.Create(ctx, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{GenerateName: "rate-"}, BinaryData: map[string][]byte{"data": make([]byte, 1024)},
		}, metav1.CreateOptions{})
		must(t, err)
	}
	writes = rate(t, clients, span, func(i int) (err error) {
		held[i].BinaryData["data"][0]++
		held[i], err = api.Update(ctx, held[i], metav1.UpdateOptions{})
		return err
	})
	reads = rate(t, clients, span, func(i int) error {
		_, err := api.Get(ctx, held[i].Name, metav1.GetOptions{})
		return err
	})
	return writes, reads
}
