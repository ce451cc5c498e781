package support

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"
)

// minSuspect is the length from which any value in a pod's environment may be a secret.
const minSuspect = 12

var secretName = regexp.MustCompile(`(?i)pass|pwd|secret|token|key|credential|auth`)

// AddKubernetes adds summaries of the Nodes, pods and events. Events and logs can quote a pod's
// environment, so it also hides that from whatever is added later. No other call may be under way.
func (b *Bundle) AddKubernetes(ctx context.Context, kube kubernetes.Interface) {
	core := kube.CoreV1()
	var private []string
	pods, err := summarize(ctx, core.Pods("").List, func(pod *corev1.Pod) any {
		private = append(private, privateValues(pod)...)
		return summarizePod(pod)
	})
	b.scrub.hide(private)
	add := func(path string, summaries []any, err error) {
		if err != nil {
			b.Miss(path, err.Error())
		}
		if err == nil || len(summaries) > 0 {
			b.AddJSON(path, summaries)
		}
	}
	add("kubernetes/pods.json", pods, err)
	nodes, err := summarize(ctx, core.Nodes().List, summarizeNode)
	add("kubernetes/nodes.json", nodes, err)
	events, err := summarize(ctx, core.Events("").List, summarizeEvent)
	add("kubernetes/events.json", events, err)
}

// summarize lists objects a page at a time, and keeps only their summaries.
func summarize[List, Item runtime.Object](ctx context.Context, list func(context.Context, metav1.ListOptions) (List, error), summary func(Item) any) ([]any, error) {
	summaries := []any{}
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return list(ctx, options)
	})
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		summaries = append(summaries, summary(object.(Item)))
		return nil
	})
	return summaries, err
}

func privateValues(pod *corev1.Pod) (values []string) {
	var variables []corev1.EnvVar
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		variables = append(variables, c.Env...)
	}
	for _, c := range pod.Spec.EphemeralContainers {
		variables = append(variables, c.Env...)
	}
	for _, v := range variables {
		if len(v.Value) >= minSuspect || secretName.MatchString(v.Name) {
			values = append(values, v.Value)
		}
	}
	return values
}

type fields = map[string]any

// summarizePod leaves out the spec, the annotations that can repeat it, and what containers said as they ended.
func summarizePod(pod *corev1.Pod) any {
	state := func(s corev1.ContainerState) any {
		switch {
		case s.Terminated != nil:
			return fields{"terminated": s.Terminated.Reason, "exit_code": s.Terminated.ExitCode, "at": s.Terminated.FinishedAt}
		case s.Waiting != nil:
			return fields{"waiting": s.Waiting.Reason}
		case s.Running != nil:
			return fields{"running_since": s.Running.StartedAt}
		}
		return nil
	}
	var containers []fields
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		containers = append(containers, fields{
			"name": c.Name, "image": c.Image, "ready": c.Ready, "restarts": c.RestartCount, "state": state(c.State), "last_state": state(c.LastTerminationState),
		})
	}
	return fields{
		"namespace": pod.Namespace, "name": pod.Name, "created": pod.CreationTimestamp, "deleted": pod.DeletionTimestamp, "node": pod.Spec.NodeName,
		"phase": pod.Status.Phase, "reason": pod.Status.Reason, "ip": pod.Status.PodIP, "containers": containers,
	}
}

func summarizeNode(node *corev1.Node) any {
	return fields{
		"name": node.Name, "labels": node.Labels, "unschedulable": node.Spec.Unschedulable, "taints": node.Spec.Taints,
		"conditions": node.Status.Conditions, "capacity": node.Status.Capacity, "allocatable": node.Status.Allocatable, "info": node.Status.NodeInfo,
	}
}

func summarizeEvent(e *corev1.Event) any {
	message := e.Message
	// These quote a container's commands and output.
	if slices.Contains([]string{"Unhealthy", "ProbeWarning", "FailedPostStartHook", "FailedPreStopHook"}, e.Reason) {
		message = hidden
	}
	return fields{
		"time": cmp.Or(e.LastTimestamp.Time, e.EventTime.Time, e.CreationTimestamp.Time).UTC().Format(time.RFC3339), "count": e.Count,
		"type": e.Type, "reason": e.Reason, "kind": e.InvolvedObject.Kind, "namespace": e.InvolvedObject.Namespace, "name": e.InvolvedObject.Name, "message": message,
	}
}
