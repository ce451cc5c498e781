package confine

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	podsecurity "k8s.io/pod-security-admission/admission"
	"k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/policy"
)

// standard is Kubernetes' baseline for pods, with its restricted list of volumes. The baseline
// alone would let a pod name one of the node's own disks as a Fibre Channel volume.
type standard struct{ evaluator policy.Evaluator }

func newStandard() (standard, error) {
	checks := policy.DefaultChecks()
	volumes := policy.CheckRestrictedVolumes()
	volumes.ID, volumes.Level = "volumeTypes", api.LevelBaseline
	for i := range volumes.Versions {
		volumes.Versions[i].OverrideCheckIDs = nil
	}
	evaluator, err := policy.NewEvaluator(append(checks, volumes), nil)
	return standard{evaluator}, err
}

// breach says how a pod, or the template in an object, falls short. It is empty for any other object.
func (s standard) breach(object runtime.Object) string {
	meta, spec := podOf(object)
	if spec == nil {
		return ""
	}
	result := policy.AggregateCheckResults(s.evaluator.EvaluatePod(api.LevelVersion{Level: api.LevelBaseline, Version: api.LatestVersion()}, meta, spec))
	return result.ForbiddenDetail()
}

func podOf(object runtime.Object) (*metav1.ObjectMeta, *corev1.PodSpec) {
	meta, spec, _ := podsecurity.DefaultPodSpecExtractor{}.ExtractPodSpec(object) // It fails for a kind that has none.
	return meta, spec
}

// trim keeps little but the name of a workload that meets the standard, or of a pod that has ended.
func (s standard) trim(object metav1.Object) {
	pod, isPod := object.(*corev1.Pod)
	ended := isPod && (pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed)
	if isPod {
		pod.Status = corev1.PodStatus{}
	}
	if meta, spec := podOf(object.(runtime.Object)); spec != nil && (ended || s.breach(object.(runtime.Object)) == "") {
		*spec, meta.Annotations, meta.Labels = corev1.PodSpec{}, nil, nil
		object.SetAnnotations(nil)
	}
}
