package metrics

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta/table"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	metricsv1beta1 "k8s.io/metrics/pkg/apis/metrics/v1beta1"
)

// ConvertToTable is for `kubectl get podmetrics` and `nodemetrics`.
func (*kubelets) ConvertToTable(_ context.Context, object, _ runtime.Object) (*metav1.Table, error) {
	rows, err := table.MetaToTableRow(object, func(item runtime.Object, _ metav1.Object, name, _ string) ([]any, error) {
		var usages []corev1.ResourceList
		switch m := item.(type) {
		case *metricsv1beta1.NodeMetrics:
			usages = append(usages, m.Usage)
		case *metricsv1beta1.PodMetrics:
			for _, container := range m.Containers {
				usages = append(usages, container.Usage)
			}
		}
		var cpu, memory resource.Quantity
		for _, usage := range usages {
			cpu.Add(*usage.Cpu())
			memory.Add(*usage.Memory())
		}
		return []any{name, cpu.String(), memory.String(), window.String()}, nil
	})
	return &metav1.Table{Rows: rows, ColumnDefinitions: []metav1.TableColumnDefinition{
		{Name: "Name", Type: "string", Format: "name"}, {Name: "CPU", Type: "string"}, {Name: "Memory", Type: "string"}, {Name: "Window", Type: "string"},
	}}, err
}
