package volumes

import (
	"encoding/json"
	"fmt"
	"path"
	"strings"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/component-helpers/storage/volume"

	"metropolis.local/metropolis/internal/kubernetes/fakeapi"
	"metropolis.local/metropolis/internal/kubernetes/localpv"
	"metropolis.local/metropolis/internal/trust/identity"
	pb "metropolis.local/proto/metropolis/v1"
)

func newNode(name string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{identity.NodeIDLabel: "id-" + name}}}
}

var enrolled = map[string]*pb.RosterEntry{
	"id-a":    {Name: "a", Roles: &pb.Roles{KubernetesWorker: &pb.Roles_KubernetesWorker{}}},
	"id-idle": {Name: "idle"},
}

// An api is a Provisioner's cluster, with the test as the rest of Kubernetes. Its methods return once all is still.
type api struct {
	*testing.T
	*fake.Clientset
	stop func()
}

func withProvisioner(t *testing.T, test func(*testing.T, *api)) {
	synctest.Test(t, func(t *testing.T) {
		a := &api{T: t, Clientset: fakeapi.New(newNode("a"))}
		a.start(false)
		a.report(report{Free: 100 * mib})
		test(t, a)
	})
}

func (a *api) start(disabled bool) {
	_, a.stop = supervise(a.T, Provisioner{Client: a.Clientset, Disabled: disabled, Node: func(id string) *pb.RosterEntry { return enrolled[id] }}.Run)
	synctest.Wait()
}

func (a *api) settle(_ any, err error) {
	a.Helper()
	must(a.T, err)
	synctest.Wait()
}

func (a *api) report(r report) {
	text, err := json.Marshal(r)
	must(a.T, err)
	node := newNode("a")
	node.Annotations = map[string]string{reportKey: string(text)}
	a.settle(a.CoreV1().Nodes().Update(a.Context(), node, metav1.UpdateOptions{}))
}

// claim makes a claim for which the scheduler has chosen the node.
func (a *api) claim(name, size string, mode corev1.PersistentVolumeAccessMode) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name, UID: types.UID(name),
			Annotations: map[string]string{volume.AnnStorageProvisioner: localpv.Driver, volume.AnnSelectedNode: "a"}},
		Spec: corev1.PersistentVolumeClaimSpec{StorageClassName: new(localpv.Class), AccessModes: []corev1.PersistentVolumeAccessMode{mode}},
	}
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
	a.settle(a.CoreV1().PersistentVolumeClaims("ns").Create(a.Context(), claim, metav1.CreateOptions{}))
	return a.reread(name)
}

func (a *api) reread(name string) *corev1.PersistentVolumeClaim {
	claim, err := a.CoreV1().PersistentVolumeClaims("ns").Get(a.Context(), name, metav1.GetOptions{})
	must(a.T, err)
	return claim
}

func (a *api) volume(claim string) *corev1.PersistentVolume {
	pv, err := a.CoreV1().PersistentVolumes().Get(a.Context(), "pvc-"+claim, metav1.GetOptions{})
	if err != nil {
		return nil
	}
	return pv
}

func (a *api) room() string {
	list, err := a.StorageV1().CSIStorageCapacities(metav1.NamespaceSystem).List(a.Context(), metav1.ListOptions{})
	must(a.T, err)
	var all []string
	for _, c := range list.Items {
		all = append(all, c.Capacity.String())
	}
	return strings.Join(all, " ")
}

func (a *api) warnedOnce(text string) {
	a.Helper()
	list, err := a.CoreV1().Events("ns").List(a.Context(), metav1.ListOptions{})
	must(a.T, err)
	var all strings.Builder
	for _, e := range list.Items {
		all.WriteString(e.Message + "\n")
	}
	equal(a.T, "events that say "+text, strings.Count(all.String(), text), 1)
}

func TestSpaceIsPromisedOnce(t *testing.T) {
	withProvisioner(t, func(t *testing.T, a *api) {
		a.claim("first", "60M", corev1.ReadWriteOnce)
		equal(t, "the size", sizeOf(a.volume("first")), 58*mib)
		equal(t, "the room", a.room(), "42Mi")
		a.report(report{Free: 42 * mib, Sizes: map[string]int64{"pvc-first": 58 * mib}})
		equal(t, "the room once the file is made", a.room(), "42Mi")

		for name, size := range map[string]string{"second": "43Mi", "absurd": "1e30"} {
			equal(t, "the node of a claim that does not fit", a.claim(name, size, corev1.ReadWriteOnce).Annotations[volume.AnnSelectedNode], "")
			equal(t, "its volume", a.volume(name), nil)
		}
		a.warnedOnce("no room for a volume of 43Mi")
		a.claim("shared", "1", corev1.ReadWriteMany)
		equal(t, "a volume for many nodes", a.volume("shared"), nil)
		a.warnedOnce("ask for ReadWriteOnce")
	})
}

func TestAClassThatBindsAtOnce(t *testing.T) {
	withProvisioner(t, func(t *testing.T, a *api) {
		for name, free := range map[string]int{"roomy": 300, "cordoned": 900} {
			node := newNode(name)
			node.Spec.Unschedulable = name == "cordoned"
			text, err := json.Marshal(report{Free: int64(free) * mib})
			must(t, err)
			node.Annotations = map[string]string{reportKey: string(text)}
			a.settle(a.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{}))
		}
		class, err := a.StorageV1().StorageClasses().Get(t.Context(), localpv.Class, metav1.GetOptions{})
		must(t, err)
		place := func(claim, size string) string {
			a.settle(a.StorageV1().StorageClasses().Update(t.Context(), class, metav1.UpdateOptions{}))
			if a.claim(claim, size, corev1.ReadWriteOnce); a.volume(claim) == nil {
				return ""
			}
			return localpv.NodeID(a.volume(claim))
		}
		class.VolumeBindingMode, class.Parameters = new(storagev1.VolumeBindingImmediate), map[string]string{fsTypeKey: "ext4"}
		equal(t, "the node with the most room", place("first", "16Mi"), "id-roomy")
		class.AllowedTopologies = []corev1.TopologySelectorTerm{{
			MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: identity.NodeIDLabel, Values: []string{"id-a"}}},
		}}
		equal(t, "the node that the class allows", place("second", "16Mi"), "id-a")
		equal(t, "a node without room", place("large", "200Mi"), "")
		a.warnedOnce("no node that the StorageClass allows has room")
		class.Parameters[fsTypeKey] = "xfs"
		equal(t, "another file system", place("xfs", "16Mi"), "")
	})
}

func TestAVolumeIsMarkedOnceItsFileIsReported(t *testing.T) {
	withProvisioner(t, func(t *testing.T, a *api) {
		a.claim("db", "16Mi", corev1.ReadWriteOnce)
		equal(t, "marked before", localpv.Created(a.volume("db")), false)
		a.report(report{Sizes: map[string]int64{"pvc-db": 16 * mib}})
		equal(t, "marked after", localpv.Created(a.volume("db")), true)
		a.report(report{})
		equal(t, "marked once the file is gone", localpv.Created(a.volume("db")), true)
	})
}

func TestExpansion(t *testing.T) {
	withProvisioner(t, func(t *testing.T, a *api) {
		claim := a.claim("c", "16Mi", corev1.ReadWriteOnce)
		claim.Spec.VolumeName, claim.Status.Phase, claim.Status.Capacity = "pvc-c", corev1.ClaimBound, a.volume("c").Spec.Capacity
		ask := func(size string) corev1.ClaimResourceStatus {
			claim.Spec.Resources.Requests[corev1.ResourceStorage] = resource.MustParse(size)
			a.settle(a.CoreV1().PersistentVolumeClaims("ns").Update(t.Context(), claim, metav1.UpdateOptions{}))
			return a.reread("c").Status.AllocatedResourceStatuses[corev1.ResourceStorage]
		}
		equal(t, "the status without room", ask("101Mi"), "")
		a.warnedOnce("no room to grow it to 101Mi")
		equal(t, "the status", ask("100Mi"), corev1.PersistentVolumeClaimNodeResizePending)
		equal(t, "the size", sizeOf(a.volume("c")), 100*mib)
		equal(t, "the conditions", len(a.reread("c").Status.Conditions), 1)
		var writes string
		for _, action := range a.Actions() {
			if action.GetVerb() == "update" {
				writes += " " + path.Join(action.GetResource().Resource, action.GetSubresource())
			}
		}
		equal(t, "the claim is marked before the volume grows", strings.Contains(writes, "claims persistentvolumeclaims/status persistentvolumes "), true)
	})
}

func TestReclaiming(t *testing.T) {
	withProvisioner(t, func(t *testing.T, a *api) {
		release := func(name string, change func(*corev1.PersistentVolume)) {
			a.claim(name, "1", corev1.ReadWriteOnce)
			must(t, a.CoreV1().PersistentVolumeClaims("ns").Delete(t.Context(), name, metav1.DeleteOptions{}))
			synctest.Wait()
			pv := a.volume(name)
			pv.Status.Phase = corev1.VolumeReleased
			change(pv)
			a.settle(a.CoreV1().PersistentVolumes().Update(t.Context(), pv, metav1.UpdateOptions{}))
		}
		release("plain", func(*corev1.PersistentVolume) {})
		release("deleted", func(pv *corev1.PersistentVolume) { pv.DeletionTimestamp = new(metav1.Now()) })
		equal(t, "kept until it is erased", a.volume("plain") != nil && len(a.volume("deleted").Finalizers) == 1, true)
		a.report(report{Free: 100 * mib, Erased: []string{"pvc-plain", "pvc-deleted"}})
		equal(t, "gone once it is erased", a.volume("plain") == nil && len(a.volume("deleted").Finalizers) == 0, true)

		release("orphan", func(pv *corev1.PersistentVolume) { pv.Labels[identity.NodeIDLabel] = "id-gone" })
		equal(t, "the volume of a deleted node", a.volume("orphan"), nil)
		release("retained", func(pv *corev1.PersistentVolume) {
			pv.Labels[identity.NodeIDLabel], pv.Spec.PersistentVolumeReclaimPolicy = "id-gone", corev1.PersistentVolumeReclaimRetain
		})
		equal(t, "a retained one stays", a.volume("retained") != nil, true)
	})
}

func TestTurningOff(t *testing.T) {
	withProvisioner(t, func(t *testing.T, a *api) {
		a.claim("c", "1", corev1.ReadWriteOnce)
		a.stop()
		a.start(true)
		_, err := a.StorageV1().StorageClasses().Get(t.Context(), localpv.Class, metav1.GetOptions{})
		equal(t, "the class is gone", err != nil, true)
		equal(t, "the room", a.room(), "")
		a.settle(a.StorageV1().CSIDrivers().Get(t.Context(), localpv.Driver, metav1.GetOptions{}))
		a.settle(nil, a.CoreV1().PersistentVolumes().Delete(t.Context(), "pvc-c", metav1.DeleteOptions{}))
		_, err = a.StorageV1().CSIDrivers().Get(t.Context(), localpv.Driver, metav1.GetOptions{})
		equal(t, "the driver goes with its last volume", err != nil, true)
	})
}

func TestVolumesThatNoWorkerServesAreFaults(t *testing.T) {
	p := &pass{Provisioner: Provisioner{Node: func(id string) *pb.RosterEntry { return enrolled[id] }}, volumes: map[string]*corev1.PersistentVolume{}}
	for _, node := range []string{"a", "idle", "deleted"} {
		p.volumes[node] = localpv.New(node, "id-"+node, minSize)
		p.volumes[node].Spec.ClaimRef, p.volumes[node].Status.Phase = &corev1.ObjectReference{Namespace: "shop", Name: node}, corev1.VolumeBound
	}
	var faults Faults
	faults.set(p.unreachable())
	equal(t, "the faults", describe(faults.VolumeFaults()), "deleted KIND_LOST shop/deleted; idle KIND_STRANDED shop/idle; ")
}

func describe(faults []*pb.VolumeFault) (text string) {
	for _, f := range faults {
		text += fmt.Sprintf("%s %v %s; ", f.GetName(), f.GetKind(), f.GetClaim())
	}
	return text
}
